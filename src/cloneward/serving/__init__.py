"""An HTTP server for plain and hardened models."""
