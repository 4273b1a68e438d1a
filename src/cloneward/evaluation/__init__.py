"""Plan runs, execute them, score, check and store."""
