"""Defenses that answer falsely only for images unlike the owner's."""
