"""MeCo: its input perturbation and its robust training."""
