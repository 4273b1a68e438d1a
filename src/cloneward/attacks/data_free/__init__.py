"""Attacks that need no images: they generate their queries."""
