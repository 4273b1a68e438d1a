"""Defenses that train the model again."""
