"""Attacks that query with a pool of unrelated public images."""
