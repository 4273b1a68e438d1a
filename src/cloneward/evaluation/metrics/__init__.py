"""How clones and defended models are scored."""
