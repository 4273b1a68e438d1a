"""Which images train and which are scored."""
