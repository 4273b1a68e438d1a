"""Grids of runs, described in TOML."""
