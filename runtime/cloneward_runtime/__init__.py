"""Answer with a model that cloneward exported, and count and watch its callers, without torch."""
