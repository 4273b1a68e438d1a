"""Calls a server as tritonclient's users do, and prints what came back. Arguments: HOST:PORT IMAGES.npy"""

import json
import sys

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

client, images = InferenceServerClient(sys.argv[1]), np.load(sys.argv[2])
metadata = client.get_model_metadata("model")
taken, given = metadata["inputs"][0], metadata["outputs"][0]["name"]


def infer(images, binary=True, **settings):
    tensor = InferInput(taken["name"], list(images.shape), taken["datatype"])
    tensor.set_data_from_numpy(images, binary_data=binary)
    try:
        return client.infer("model", [tensor], **settings).as_numpy(given).tolist()
    except InferenceServerException as error:
        return error.message()


seen = {
    "ready": client.is_server_live() and client.is_server_ready() and client.is_model_ready("model"),
    "refusal": infer(images[:, :, 1:]),
    "answers": [
        infer(images),
        infer(images, outputs=[InferRequestedOutput(given)], model_version="1", request_id="7"),
        infer(images, binary=False, outputs=[InferRequestedOutput(given, binary_data=False)]),
        infer(images, request_compression_algorithm="gzip"),
        infer(images, request_compression_algorithm="deflate"),
    ],
}
json.dump(seen, sys.stdout)
