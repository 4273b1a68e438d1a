"""Readers of tables that hold the images themselves, and what all tables share."""
