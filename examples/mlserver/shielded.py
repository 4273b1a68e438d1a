"""A shield as an MLServer runtime. It takes image files in base64, as one BYTES tensor.

    pip install ./runtime mlserver
    cp model.onnx examples/mlserver/ && mlserver start examples/mlserver

Put it behind a gateway that checks each caller, and that sets the header X-Client in place of any it sent.
"""

import asyncio
import base64

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.errors import MLServerError
from mlserver.types import InferenceRequest, InferenceResponse
from mlserver.utils import get_model_uri

from cloneward_runtime import RequestError, Shield


class Shielded(MLModel):
    async def load(self) -> bool:
        self._shield = Shield(await get_model_uri(self.settings), **self.settings.parameters.extra)
        return True

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        client = request.parameters.headers.get("x-client", "")
        try:
            photos = [base64.b64decode(text) for text in request.inputs[0].data]
        except (ValueError, TypeError, IndexError):
            raise MLServerError("Expected image files in base64.", 400) from None
        try:
            answers = await asyncio.to_thread(self._shield.predict_many, photos, client)
        except RequestError as error:
            raise MLServerError(str(error), error.status) from None
        rows = np.float32([[answer[name] for name in self._shield.class_names] for answer in answers])
        outputs = [
            NumpyCodec.encode_output("probabilities", rows),
            StringCodec.encode_output("label", [next(iter(answer)) for answer in answers], use_bytes=False),
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)

    async def unload(self) -> bool:
        self._shield.close()
        return True
