"""`decoy`: its gate and its keyed answers."""
