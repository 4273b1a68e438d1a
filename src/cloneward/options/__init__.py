"""Settings that are both flags and keyword arguments. Nothing here imports torch, so --help is quick."""
