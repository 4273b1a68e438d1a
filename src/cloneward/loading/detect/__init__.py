"""Finding a model's preprocessing and the order of its classes by trial."""
