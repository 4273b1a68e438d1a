"""ZSDB3KD, and its search for decision boundaries."""
