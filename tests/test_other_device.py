"""Every command runs with its default device on a machine with a GPU, which `other_device` simulates."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import other_device
import pytest
import torch
from PIL import Image

if __name__ == "__main__":
    other_device.install()

from photos import colour_data, colour_model, save_backbone, tinted
from tie_traffic import TIES, send
from toy import toy_dataset, toy_images, train_toy_target

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.data.images import Dataset, Images
from cloneward.defenses import DEFENSES
from cloneward.exporting.export import manifest_of
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget
from cloneward_runtime.shape import ImageShape
from cloneward_runtime.state import State

pytestmark = pytest.mark.slow

CLONE = "lenet5-fifth"
QUICK = {"clone": CLONE, "budget": 20, "evaluation_images": 20}
KEY = Path("key")


def quick(registry, name, setting):
    return f"{name}:{setting}" if setting.partition("=")[0] in registry[name].model_fields else name


def finished(result):
    assert result.runs
    for run in result.runs:
        assert run.status != "failed" and not run.unmeasured, f"{run.variant}: {run.reason or run.unmeasured}"
    return result


@contextmanager
def computing_there(exactly=False):
    other_device.CONVOLUTIONS.clear()
    yield
    assert other_device.CONVOLUTIONS, "the device was left idle"
    assert not (exactly and other_device.CONVOLUTIONS["tf32"]), "an answer was computed in TF32"


def served(model, images):
    answers = []

    def call(url):
        tensor = {"name": "images", "datatype": "FP32", "shape": images.shape, "data": images.tolist()}
        try:
            reply = httpx.post(f"{url}/infer", json={"inputs": [tensor]}, trust_env=False, timeout=100)
            answers.append(reply.raise_for_status().json()["outputs"][0]["data"])
        finally:
            signal.raise_signal(signal.SIGTERM)

    def on_ready(url):
        threading.Thread(target=call, args=(url,)).start()

    cloneward.serve(model, port=0, device="auto", on_ready=on_ready)
    return torch.tensor(answers[0]).view(len(images), -1)


def every_attack():
    shape = ImageShape(3, 34, 9)
    pixels = torch.randint(256, (24, *shape), generator=generator(0), dtype=torch.uint8)
    images = Images(pixels, torch.arange(24) % 4)
    data = Dataset("noise", images[:8], images[8:16])
    model = WrappedTarget.of_network(build_network(CLONE, shape, 4, generator(0)), CLONE, shape, 4)
    attacks = [quick(ATTACKS, name, "effort=0.1") for name in ATTACKS.names]
    options = {"pool": images[16:], "answers": "probabilities", "known_images": 8, **QUICK}
    with computing_there():
        finished(cloneward.audit(model, data, attack=attacks, **options))
    finished(cloneward.audit(model, data, attack="noise:effort=0.1", transfer=True, diagnose=True, **options))


def toy():
    data = toy_dataset()
    return train_toy_target(data), data.with_splits({"train": data.train[:200], "test": data.test[:20]})


def every_defense():
    model, data = toy()
    defenses = [quick(DEFENSES, name, "steps=2") for name in DEFENSES.names]
    options = {"attack": "noise:effort=0.1", "answers": "probabilities", "defense_aware": False, **QUICK}
    result = finished(cloneward.compare(model, data, defense=defenses, **options))
    assert len(result.targets) == len(defenses) + 1
    for defense in ("meco:epochs=1", "meco:retrain=head", "misinformation:steps=2", "top-k"):
        cloneward.harden(model, data, defense=defense, watermark=True, key_file=KEY)


def photos_and_backbones():
    data, backbone = colour_data(), save_backbone(Path("backbone"))
    options = {
        "backbone": backbone,
        "pool": tinted(12, 2),
        "known_images": 6,
        "budget": 20,
        "attack": "collage",
    }
    hardened = cloneward.harden(colour_model(), data, defense="decoy:gate=features,steps=2", key_file=KEY)
    with computing_there():
        finished(cloneward.audit(hardened, data, "audit", evaluation_images=12, **options))
    finished(
        cloneward.audit(colour_model(), data, evaluation_images=3, answers="label", transfer=True, **options)
    )
    steered = options | {"attack": ["mega", "collage"], "budget": 45, "answers": "probabilities"}
    finished(cloneward.audit(colour_model(), data, evaluation_images=3, **steered))


def from_training_to_verifying():
    _, data = toy()
    with computing_there():
        cloneward.train(data, "model.safetensors", arch=CLONE, epochs=1)
    model = toy()[0]
    cloneward.export(model, "model.onnx")
    Path("logs/acme").mkdir(parents=True)
    for number, pixels in enumerate(toy_images(4, 2).pixels):
        Image.fromarray(pixels[0].numpy()).save(f"logs/acme/{number}.png")
    with computing_there():
        cloneward.harden(model, data, "plain.safetensors", key_file=KEY)
    for number, source in enumerate([model.network(), "model.onnx"]):
        file, images = f"{number}.safetensors", data.test.floats(slice(8))
        hardened = cloneward.harden(
            source, data, file, defense="decoy:gate=features,steps=20", watermark=True, key_file=KEY
        )
        assert all(tensor.is_cpu for tensor in hardened.guard.state_dict().values())
        finished(cloneward.audit(file, data, attack="noise:effort=0.1", defense_aware=False, **QUICK))
        cloneward.export(file, f"{number}.onnx")
        assert torch.allclose(served(file, images), hardened(images), atol=1e-3)
        assert len(cloneward.scan(file, "logs").clients) == 1
        assert cloneward.verify(file, file, data, budget=100).p_value < 0.01
    with computing_there(exactly=True):
        served("plain.safetensors", images)
    with computing_there(exactly=True):
        assert cloneward.verify("plain.safetensors", "plain.safetensors", data, budget=50).queries == 50
    hardened.ties = TIES
    with closing(State("state")) as state:
        send(state, data.train.pixels[:60].numpy(), ties=TIES, names=manifest_of(hardened).class_names)
    with patch("cloneward.verification.ties._WORTH_A_CONTROL", 1):
        assert cloneward.verify(hardened, file, state="state", budget=100).ties


SCENARIOS = [every_attack, every_defense, photos_and_backbones, from_training_to_verifying]


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_on_another_device(scenario, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, __file__, scenario], cwd=tmp_path, env=environment, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()


if __name__ == "__main__":
    KEY.write_text("a key for tests only")
    patch("cloneward.attacks.small_images._STEPS_WITHOUT_QUERIES", (1, 1)).start()
    patch("cloneward.defenses.decoy.gate._ROUND", 2).start()
    patch("cloneward.attacks.treatments._STEPS", 2).start()
    globals()[sys.argv[1]]()
