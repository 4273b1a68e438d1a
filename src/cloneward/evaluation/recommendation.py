"""Moved to findings.py."""

from cloneward.evaluation.findings import recommend as recommend
