"""A result's verdict, under the name that the manual gives it."""

from cloneward.evaluation.verdict import verdict as verdict
