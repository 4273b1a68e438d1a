"""Whether a model was cloned from a hardened one: a test whose chance comes from the key alone."""
