"""Runs inside MLServer, which has no ONNX runtime of its own."""

import base64

import numpy as np
import onnxruntime
from jpeg import JpegModel
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Onnx(MLModel):
    async def load(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        (self._input,), self._output = self._session.get_inputs(), self._session.get_outputs()[0].name
        return True

    async def predict(self, request):
        images = NumpyCodec.decode_input(request.inputs[0])
        parts = images[:, None] if self._input.shape[0] == 1 else [images]
        rows = [self._session.run([self._output], {self._input.name: part})[0] for part in parts]
        output = NumpyCodec.encode_output(self._output, np.concatenate(rows))
        return InferenceResponse(model_name=self.name, outputs=[output])


class Jpeg(MLModel):
    async def load(self):
        self._model = JpegModel(self.settings.parameters.uri)
        return True

    async def predict(self, request):
        rows = [self._model(base64.b64decode(text)) for text in request.inputs[0].data]
        output = NumpyCodec.encode_output("logits", np.concatenate(rows))
        return InferenceResponse(model_name=self.name, outputs=[output])
