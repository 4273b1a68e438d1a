import base64
import io
import runpy
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from peers.launch import mlserver_in
from PIL import Image
from toy import toy_images

from cloneward_runtime import Shield

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests" / "fixtures" / "runtime-1.onnx"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


HONEST = png(toy_images(1, 7).pixels[0, 0].numpy())
FOREIGN = list(map(png, np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8)))


def test_the_fastapi_app_answers_refuses_and_blocks_a_thief(tmp_path, monkeypatch):
    for name, value in {"MODEL": MODEL, "STATE": tmp_path, "API_KEYS": '{"a": "ann", "e": "eve"}'}.items():
        monkeypatch.setenv(name, str(value))
    app = TestClient(runpy.run_path(ROOT / "examples" / "fastapi" / "app.py")["app"])

    def send(photo, key):
        return app.post("/predict", content=photo, headers={"X-API-Key": key})

    assert send(HONEST, "a").json() == Shield(MODEL).predict(HONEST)
    assert [send(HONEST, "x").status_code, send(b"text", "a").status_code] == [401, 400]
    assert [send(photo, "e").status_code for photo in FOREIGN][::39] == [200, 403]
    assert send(HONEST, "a").status_code == 200


@pytest.mark.peer
def test_the_mlserver_runtime_answers_refuses_and_blocks_a_thief(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "mlserver", tmp_path / "model")
    shutil.copy(MODEL, folder / "model.onnx")

    def send(photos, **headers):
        data = [base64.b64encode(photo).decode() for photo in photos]
        body = {"inputs": [{"name": "files", "datatype": "BYTES", "shape": [len(data)], "data": data}]}
        return httpx.post(f"{server.url}/infer", json=body, headers=headers, trust_env=False)

    shield, ann, eve = Shield(MODEL), {"X-Client": "ann"}, {"X-Client": "eve"}
    wanted = shield.predict(HONEST)
    with mlserver_in(folder, ROOT / "runtime") as server:
        probabilities, labels = (output["data"] for output in send([HONEST], **ann).json()["outputs"])
        assert probabilities == pytest.approx([wanted[name] for name in shield.class_names], abs=1e-3)
        assert labels == list(wanted)[:1]
        assert [send([HONEST]).status_code, send([b"text"], **ann).status_code] == [400, 400]
        assert send(FOREIGN, **eve).status_code == send([HONEST], **eve).status_code == 403
