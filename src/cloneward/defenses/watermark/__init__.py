"""A keyed mark in the served probabilities, alone or on top of another defense."""
