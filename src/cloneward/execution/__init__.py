"""Running jobs on threads, processes or Ray. It knows nothing of attacks."""
