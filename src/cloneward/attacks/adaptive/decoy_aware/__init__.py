"""The attack on `decoy`."""
