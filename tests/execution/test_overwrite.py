"""--overwrite discards cloneward's earlier work, and nothing else."""

import os
import shutil
from dataclasses import replace

import pytest
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_logits, v2_pages

import cloneward
from cloneward.experiments.result import PRODUCTS
from cloneward.storage.output_folder import open_output_dir

QUICK = {
    "attack": "noise:effort=0.02",
    "budget": 64,
    "answers": "label",
    "clone": "lenet5-fifth",
    "workers": 1,
}
USERS = ("notes.txt", "clones/best.safetensors", "work/photos/1.png", "work/labels-2024010112.json")


@pytest.fixture(scope="module")
def data(dataset):
    return replace(dataset, test=dataset.test[:20])


@pytest.fixture(scope="module")
def audited(target, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    cloneward.audit(target, data, folder, **QUICK)
    return folder


@pytest.fixture
def out(audited, tmp_path):
    return shutil.copytree(audited, tmp_path / "out")


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def overwrite(folder, **options):
    with open_output_dir(folder, {"other": "settings"}, overwrite=True, **options):
        pass


def test_the_users_files_stay(out):
    theirs = [*USERS, "clones/from-another-audit-0123456789.safetensors", "work/.mine.partial"]
    put(out, [*theirs, "work/decoy-0123456789.guard", "work/features.sqlite", "work/.0123456789ab.partial"])
    overwrite(out)
    assert files(out) == {*theirs, "cloneward.json"}


def test_clones_go_even_if_the_work_was_deleted(out):
    shutil.rmtree(out / "work")
    overwrite(out)
    assert files(out) == {"cloneward.json"}


def test_a_clone_that_is_the_input_stays(out, data):
    (clone,) = out.glob("clones/*")
    before = clone.read_bytes()
    cloneward.audit(clone, data, out, overwrite=True, **QUICK)
    assert clone.read_bytes() == before


def test_an_input_in_the_place_of_a_report_is_refused(out):
    with pytest.raises(cloneward.InputError, match="is an input"):
        overwrite(out, inputs=[out / "result.json"])


def test_an_experiment_keeps_the_users_files_and_can_use_their_folder_again(audited, tmp_path):
    kept, gone = tmp_path / "audits/kept-0123456789", tmp_path / "audits/gone-0123456789"
    with open_output_dir(tmp_path, {}, products=PRODUCTS):
        for audit in (kept, gone):  # an experiment writes nothing for a pipeline
            shutil.copytree(audited, audit, ignore=shutil.ignore_patterns("summary.md", "junit.xml"))
        put(tmp_path, ["tables/table-1.csv", "tables/mine.csv"])
        put(kept, USERS)
    overwrite(tmp_path, products=PRODUCTS)
    assert files(tmp_path / "tables") == {"mine.csv"} and not gone.exists()
    with open_output_dir(kept, {"other": "settings"}):
        assert files(kept) >= {*USERS}


@pytest.mark.parametrize("damage", [b"", b"\0" * 99, b"[]", b'{"format": 1e999}', b"[" * 5000])
def test_a_damaged_manifest_is_named_and_yields_to_overwrite(damage, out):
    (out / "cloneward.json").write_bytes(damage)
    with pytest.raises(cloneward.InputError, match=r"damaged.*--overwrite"), open_output_dir(out, {}):
        pass
    overwrite(out)
    aside = {"cloneward.replaced-1.json", "result.replaced-1.json", "report.replaced-1.html"}
    assert files(out) == {"cloneward.json", *aside}


def test_a_damaged_ledger_yields_to_overwrite(out):
    (out / "work/ledger.sqlite").write_bytes(b"damaged" * 99)
    overwrite(out)
    assert files(out) == {"cloneward.json"}


def test_a_read_only_folder_is_named_before_anything_goes(out, monkeypatch):
    before = files(out)
    monkeypatch.setattr(os, "access", lambda path, mode: path != out / "clones")  # root may write anywhere
    with pytest.raises(cloneward.InputError, match="clones is read-only"):
        overwrite(out)
    assert files(out) == before


def test_an_endpoints_count_goes_on_and_its_answers_do_not(target, data, tmp_path):
    with mock_endpoint(v2_logits(target), v2_pages()) as server:

        def audit(**options):
            cloneward.audit(server.url + V2_PATH, data, tmp_path, **QUICK, **options)
            return images_in(server.posts)

        once = audit(max_queries=1000)
        assert audit(max_queries=1000, overwrite=True) == 2 * once
        with pytest.raises(cloneward.InputError, match=f"{2 * once} images have been sent"):
            audit(max_queries=2 * once + 70, overwrite=True)
        assert audit(max_queries=2 * once + 70) < 2 * once + QUICK["budget"]  # the refusal discarded nothing


def test_an_earlier_pass_is_withdrawn_and_a_users_own_summary_is_kept(tmp_path):
    for number, left in ((2, set()), (1, {"summary.replaced-1.md"})):
        with open_output_dir(tmp_path, {}):
            (tmp_path / "result.json").write_text(f'{{"format": {number}}}')
            (tmp_path / "summary.md").write_text("It passed.")
        with open_output_dir(tmp_path, {}, overwrite=number == 1):
            assert {file.name for file in tmp_path.glob("*.md")} == left
