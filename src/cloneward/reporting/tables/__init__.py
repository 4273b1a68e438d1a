"""The report's tables, and their writers."""
