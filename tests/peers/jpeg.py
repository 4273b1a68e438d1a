"""The least that answering a JPEG takes, with no part of cloneward."""

import io

import numpy as np
import onnxruntime
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class JpegModel:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._input = self._session.get_inputs()[0].name

    def __call__(self, file):
        pixels = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"), np.float32) / 255
        return self._session.run(None, {self._input: ((pixels - MEAN) / STD).transpose(2, 0, 1)[None]})[0]
