"""Attacks that know which defense they face."""
