"""Fitting a defense to a model, and calibrating its strength."""
