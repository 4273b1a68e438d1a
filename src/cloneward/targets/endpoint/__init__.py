"""A model behind a URL: Open Inference (V2), TensorFlow Serving (V1) or MLflow."""
