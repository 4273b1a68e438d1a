"""What executes a model: torch or onnxruntime."""
