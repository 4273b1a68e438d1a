"""DFMS-HL, and the shapes that its generator starts from."""
