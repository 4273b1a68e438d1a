"""One module for each way in which a model is stored."""
