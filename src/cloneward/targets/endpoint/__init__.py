"""A model behind a URL: Open Inference (V2), TensorFlow Serving (V1) or MLflow."""

from cloneward.targets.endpoint.connecting import connect
from cloneward.targets.endpoint.target import EndpointTarget

__all__ = ["EndpointTarget", "connect"]
