"""Random changes to images: augmentations for training and corruptions for testing."""
