"""A plain or hardened model as one ONNX file."""
