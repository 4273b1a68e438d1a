"""Measure how cheaply an image classifier can be cloned through its API, and make it harder."""
