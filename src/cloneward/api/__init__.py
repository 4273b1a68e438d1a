"""The Python entry points. Each command's flags are its function's keyword arguments."""
