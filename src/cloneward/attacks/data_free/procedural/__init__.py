"""Generated queries in styles that a bandit chooses."""
