"""Defenses that change every answer and leave the model alone."""
