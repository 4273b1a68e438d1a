"""The published attacks of a thief who has a pool, or a few real images."""
