"""Which runs an audit has, and how long they will take."""
