"""Noticing a thief among the clients, from what each one sends."""
