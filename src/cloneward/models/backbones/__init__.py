"""Frozen public networks, and linear heads on their features."""
