import io
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from loopback import serving
from PIL import Image
from toy import toy_images

import cloneward
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.exporting.export import graph_to_serve
from cloneward.randomness import generator
from cloneward_runtime import ImageError, InputError, RequestError, Shield
from cloneward_runtime.exported import MANIFEST_KEY, Graph
from cloneward_runtime.state import State

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "release-0.1.0" / "marked-decoy.safetensors"
HONEST = toy_images(60, 7).pixels
FOREIGN = torch.randint(256, (40, 1, 16, 16), generator=generator(0), dtype=torch.uint8)


def png(pixels, size=(16, 16)):
    Image.fromarray(pixels[0].numpy()).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def rows(answers, names):
    return np.array([[answer[name] for name in names] for answer in answers])


def status(call, *given, **keywords):
    try:
        call(*given, **keywords)
    except RequestError as refusal:
        return refusal.status
    return 200


@pytest.fixture(scope="module")
def hardened():
    return cloneward.load(RELEASED)


@pytest.fixture(scope="module")
def exported(hardened, tmp_path_factory):
    cloneward.export(hardened, path := tmp_path_factory.mktemp("export") / "model.onnx", runtime=True)
    return path


def test_the_graph_gives_every_column_that_torch_does(hardened, exported):
    pixels = torch.cat([HONEST, FOREIGN]).numpy()
    got, wanted = Graph.open(exported)(pixels), hardened.outputs(pixels)
    assert 20 < got.rejected.sum() < 60 and (got.rejected == wanted.rejected).all()
    assert abs(got.sketches.astype(int) - wanted.sketches).max() <= 1
    for name in ("replies", "true_replies", "undefended"):
        np.testing.assert_allclose(getattr(got, name), getattr(wanted, name), atol=2e-3, rtol=1e-3)
    assert (got.replies == got.true_replies).all(1).tolist() == (~got.rejected).tolist()
    assert abs(got.true_replies - got.undefended)[got.rejected].max() > 0.01  # the mark
    assert exported.stat().st_mode & 0o777 == 0o600


def test_it_answers_as_serve_does_with_decoys_and_credit(hardened, exported, tmp_path):
    files = [png(pixels) for pixels in (*FOREIGN[:3], *HONEST, *FOREIGN[3:6])] + [png(HONEST[0], (41, 23))]
    with serving(hardened, client_header="Client") as server, Shield(exported, tmp_path) as shield:
        served = [server.post("/predictions/model", content=f, headers={"Client": "a"}).json() for f in files]
        answers = [shield.predict(file, client="a") for file in files]
    names = shield.class_names
    np.testing.assert_allclose(rows(answers, names), rows(served, names), atol=2e-3)
    assert [next(iter(answer)) for answer in answers] == [next(iter(reply)) for reply in served]
    foreign = hardened.outputs(FOREIGN[:6].numpy())
    assert foreign.rejected.all()
    np.testing.assert_allclose(rows(answers[:3], names), foreign.replies[:3], atol=2e-3)
    np.testing.assert_allclose(rows(answers[-4:-1], names), foreign.true_replies[3:], atol=2e-3)


def test_a_plain_model_takes_bytes_a_path_or_a_pillow_image(target, tmp_path):
    named = target.changed(class_names=("crane", "crane", "<b>", "é"))
    cloneward.export(named, tmp_path / "plain.onnx", runtime=True, resize=20, crop=16)
    (path := tmp_path / "a.png").write_bytes(png(HONEST[0], (50, 30)))
    wanted = cloneward.load(target, resize=20, crop=16)(path)[0].tolist()
    shield = Shield(tmp_path / "plain.onnx")
    assert shield.class_names == ("crane (0)", "crane (1)", "<b>", "é")
    for answer in shield.predict_many([path.read_bytes(), path, str(path), Image.open(path)]):
        assert [answer[name] for name in shield.class_names] == pytest.approx(wanted, abs=1e-5)
        assert list(answer.values()) == sorted(answer.values(), reverse=True)
    with pytest.raises(InputError, match="`on_alarm` block would never act"):
        Shield(tmp_path / "plain.onnx", tmp_path, on_alarm="block")


def test_each_refusal_has_a_status_and_costs_nothing(exported, tmp_path):
    with Shield(exported, tmp_path, quota=2, max_megapixels=0.001) as shield:
        for photo in (b"", b"GIF89a", png(HONEST[0])[:60], tmp_path / "missing.png", np.zeros((16, 16))):
            with pytest.raises(ImageError):
                shield.predict(photo, "ann")
        photo = png(HONEST[0])
        assert status(shield.predict, png(HONEST[0], (40, 40)), "ann") == 413
        assert status(shield.predict_many, [photo] * 3, "ann") == 413
        assert [status(shield.predict, photo, name) for name in (None, "", 7)] == [400] * 3
        assert [status(shield.predict, photo, "ann") for _ in range(3)] == [200, 200, 429]
        assert status(shield.predict, photo, "ann", quota=3) == 200
        assert [status(shield.predict, photo, "bob", rate_limit=0.01) for _ in range(2)] == [200, 429]
        with pytest.raises(InputError, match="`quota` cannot be 0"):
            shield.predict(photo, "bob", quota=0)
        shield.block("cat")
        assert status(shield.predict, photo, "cat") == 403


def test_the_owner_is_told_of_a_bad_setting_and_of_why_the_state_has_failed(exported, tmp_path, caplog):
    numbers = {"max_megapixels": None, "threads": "2", "evidence_days": float("nan"), "rate_limit": 0}
    for keyword, value in (numbers | {"state": "", "on_alarm": "warn", "quota_period": "week"}).items():
        with pytest.raises(InputError, match=f"`{keyword}` (cannot be|is empty)"):
            Shield(exported, **{keyword: value})
    with pytest.raises(InputError, match="not its export"):
        cloneward.serve(exported, port=0, client_header="Client", mark_clients=True)
    with Shield(exported, tmp_path) as shield, closing(State(tmp_path)) as state:
        state.execute("DROP TABLE cloneward_clients")
        assert status(shield.predict, png(HONEST[0]), "ann") == 503 and "no such table" in caplog.text


def test_scan_finds_the_very_alarm_that_a_shield_did(exported, tmp_path):
    alarms, folder = [], tmp_path / "logs" / "eve"
    folder.mkdir(parents=True)
    with Shield(exported, alarm_callback=alarms.append) as shield:
        for number, pixels in enumerate((*HONEST[:35], *FOREIGN)):
            (folder / f"{number}.png").write_bytes(png(pixels))
            shield.predict(png(pixels), "eve")
    (scanned,) = cloneward.scan(RELEASED, folder.parent).clients
    assert [(alarm.alarm_after, alarm.evidence) for alarm in alarms] == [
        (scanned.alarm_after, scanned.evidence)
    ]


def test_a_thief_is_reported_and_blocked_until_it_is_cleared(exported, tmp_path):
    alarms = []
    with Shield(exported, tmp_path, on_alarm="block", alarm_callback=alarms.append) as shield:
        assert {status(shield.predict, png(pixels), "ann") for pixels in HONEST} == {200}
        assert [status(shield.predict, png(pixels), "eve") for pixels in FOREIGN][30:] == [403] * 10
    assert [alarm.client for alarm in alarms] == ["eve"]
    with Shield(exported, tmp_path, on_alarm="block") as shield:
        assert status(shield.predict, png(HONEST[0]), "eve") == 403
        assert shield.clear_alarm("eve") and status(shield.predict, png(HONEST[0]), "eve") == 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_workers_keep_one_quota_exactly(exported, tmp_path):
    def work():
        with ThreadPoolExecutor(3) as pool:
            statuses = list(pool.map(lambda pixels: status(shield.predict, png(pixels), "ann"), HONEST))
        answered.put(statuses.count(200))

    context = multiprocessing.get_context("fork")
    answered = context.Queue()
    with Shield(exported, tmp_path, quota=101, threads=2) as shield:
        shield.predict(png(HONEST[0]), "ann")
        workers = [context.Process(target=work, daemon=True) for _ in range(2)]
        for worker in workers:
            worker.start()
        work()
        assert sum(answered.get(timeout=60) for _ in range(3)) == 100


def test_a_file_that_cannot_be_used_is_told_how_to_make_one(exported, tmp_path):
    def changed(text):
        model = onnx.load(exported)
        onnx.helper.set_model_props(model, {MANIFEST_KEY: text} if text else {})
        return model.SerializeToString()

    contents = {
        "not exported for the runtime.*--runtime": changed(None),
        "damaged.*--runtime": changed(json.dumps({"format": 1})),
        "runtime format 2.*Upgrade": changed(json.dumps({"format": 2})),
        "cannot open.*--runtime": RELEASED.read_bytes(),
    }
    for message, content in contents.items():
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(InputError, match=message):
            Shield(tmp_path / "model.onnx")
    with pytest.raises(InputError, match="No such file"):
        Shield(tmp_path / "missing.onnx")
    with pytest.raises(InputError, match="model that it was made from"):
        cloneward.export(exported, tmp_path / "again.onnx")


def test_serve_runs_the_graph_with_its_monitor_where_there_can_be_one(hardened, exported):
    gate = Graph.open(exported).manifest.monitor.gate
    assert graph_to_serve(hardened).manifest.monitor.gate == gate
    assert graph_to_serve(cloneward.load(exported)).manifest.monitor.gate == gate
    function = cloneward.load(lambda images: images.flatten(1)[:, :4], input_shape="1x16x16")
    assert graph_to_serve(function) is None


def test_a_file_of_format_1_answers_as_it_did():
    stored, shield = (
        json.loads((FIXTURES / "runtime-1.json").read_text()),
        Shield(FIXTURES / "runtime-1.onnx"),
    )
    answers = shield.predict_many(map(png, (*FOREIGN[:4], *HONEST[:4])), "ann")
    np.testing.assert_allclose(rows(answers, shield.class_names), stored["answers"], atol=2e-3)
    manifest = Graph.open(FIXTURES / "runtime-1.onnx").manifest
    assert (manifest.monitor.gate, manifest.ties.key.hex()) == (stored["gate"], stored["key"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_model_with_a_fixed_batch_takes_any_number_of_photos(tmp_path, reshapes):
    """Its batch can be freed if only a reshape fixes it, and not if a constant has a row for each image."""
    module = torch.nn.Linear(256, 3)
    module.weight.data = torch.randn(3, 256, generator=generator(0)) / 16

    class Fixed(torch.nn.Module):
        def forward(self, images):
            return module.eval().requires_grad_(False)(
                images.view(2, 256) + (0 if reshapes else torch.zeros(2, 1))
            )

    torch.onnx.export(Fixed(), (torch.zeros(2, 1, 16, 16),), tmp_path / "fixed.onnx", dynamo=False)
    model = cloneward.load(tmp_path / "fixed.onnx", pixel_range=(0, 1))
    assert model.backend.fixed_batch == (None if reshapes else 2)
    cloneward.export(model, tmp_path / "model.onnx", runtime=True)
    answers = Shield(tmp_path / "model.onnx").predict_many(map(png, HONEST[:5]))
    np.testing.assert_allclose(rows(answers, "012"), model(HONEST[:5]), atol=1e-5)


@pytest.mark.parametrize("name", ["decoy-1", "decoy-3", "release-0.1.0/watermark-flips"])
def test_other_guards_and_older_files_answer_as_in_torch(name, tmp_path):
    model = cloneward.load(FIXTURES / f"{name}.safetensors")
    photos = [Image.fromarray(pixels[0].numpy()) for pixels in (*HONEST[:8], *FOREIGN[:8])]
    cloneward.export(model, tmp_path / "model.onnx", runtime=True)
    shield = Shield(tmp_path / "model.onnx")
    answers = shield.predict_many(photos)
    np.testing.assert_allclose(rows(answers, shield.class_names), model(photos), atol=2e-3)


def test_a_random_guard_is_exported_but_served_from_torch(target, dataset, tmp_path):
    model = Hardened.fit(target, DEFENSES.create("randp"), Owner(dataset.train[:50], generator(0), b"key"))
    cloneward.export(model, tmp_path / "model.onnx", runtime=True)
    first, second = Shield(tmp_path / "model.onnx").predict_many([png(HONEST[0])] * 2)
    assert first != second and graph_to_serve(model) is None


def test_nan_is_a_fault_and_no_answer(tmp_path):
    class Root(torch.nn.Module):
        def forward(self, images):
            return (images.flatten(1)[:, :3] - 2 * (images.amin((1, 2, 3)) == 1)[:, None]).sqrt()

    model = cloneward.load(Root(), input_shape="1x16x16", pixel_range=(0, 1), output_kind="logits")
    cloneward.export(model, tmp_path / "model.onnx", runtime=True)
    with pytest.raises(InputError, match="NaN"):
        Shield(tmp_path / "model.onnx").predict(Image.new("L", (16, 16), 255))
