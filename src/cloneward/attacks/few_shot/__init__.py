"""Attacks that start from a few of the owner's own images."""
