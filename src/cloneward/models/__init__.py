"""Networks, their training and their files."""
