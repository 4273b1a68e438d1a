from cloneward.reporting.page import render as render
