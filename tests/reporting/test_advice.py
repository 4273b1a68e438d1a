import ast
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer
from results import full_result, head_run, made_up_result, made_up_run, next_steps, photo_result

from cloneward.api.audit import record_invocation
from cloneward.cli.commands import app
from cloneward.evaluation.result import Check, Result, TargetResult
from cloneward.options.model import ModelOptions
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import summary


def commands(result):
    return [command for step in next_steps(result) for command in step.commands]


def parsed(result):
    """Each command's verb and arguments, as the real command line reads them."""
    read = []
    for command in commands(result):
        _, verb, *words = shlex.split(command)
        given = typer.main.get_command(app).commands[verb].make_context(verb, words).params
        del given["debug"]
        read.append((verb, {name: value for name, value in given.items() if value not in (None, (), [])}))
    return read


def invoked(model="model.onnx", data="pets", out="out", **options):
    return photo_result([head_run("collage")], invocation=record_invocation(model, data, out, options))


@pytest.mark.parametrize(
    ("runs", "opening"),
    [
        ([head_run("remix", 0.88, no_query_accuracy=0.87)], "Against a thief with no images like"),
        ([head_run("field", 0.88)], "No defense stops a thief with real images"),
        ([head_run("remix", 0.5, no_query_accuracy=0.3)], "Against a thief with no images like"),
    ],
)
def test_the_first_step_answers_the_thief_who_won(runs, opening):
    assert next_steps(photo_result([head_run("collage", 0.8), *runs]))[0].text.startswith(opening)


@pytest.mark.parametrize(
    ("labels", "status", "advised"), [(0.6, "ok", True), (0.84, "ok", False), (0.2, "inconclusive", False)]
)
def test_labels_only_is_advised_where_labels_teach_less(labels, status, advised):
    runs = [head_run("remix", 0.85), head_run("remix", labels, answers="label", status=status)]
    assert any("--defense label-only" in command for command in commands(photo_result(runs))) == advised


def test_a_photo_model_with_no_pool_is_advised_one():
    def advised(result):
        return any("--pool" in step.text for step in next_steps(result))

    assert advised(photo_result([head_run()]))
    assert not advised(photo_result([head_run("collage")])) and not advised(made_up_result([made_up_run()]))


def test_an_audit_without_backbones_is_to_be_repeated_before_anything_else():
    invocation = record_invocation("m.onnx", "pets", "out", {"backbone": ["none"]})
    checks = [Check(id="no-pretrained-thief", message="")]
    first = next_steps(photo_result([made_up_run(score=0.5)], invocation=invocation, checks=checks))[0]
    assert first.commands == ("cloneward audit m.onnx --data pets --out out-no-pretrained-thief",)


def test_a_model_near_chance_is_to_be_mended_before_anything_else():
    (step,) = next_steps(made_up_result([made_up_run()], checks=[Check(id="target-near-chance", message="")]))
    assert "--pixel-range" in step.text and not step.commands


def test_each_command_gets_the_flags_that_it_accepts():
    result = invoked(
        Path("my models/it's; v2.pt"),
        "../pet photos",
        "runs/a/",
        arch="timm:resnet18",
        trust=True,
        pixel_range=(-1, 1),
        mean=np.array([0.485, 0.456, 0.406]),
        bgr=False,
        crop=224,
        class_order=["dog", "cat, black"],
        pool="$HOME pool",
        attack=["textures", "noise"],
        show_images=False,
        overwrite=True,
        seed=None,
    )
    (_, harden), (_, hardened), (_, compare), (_, again) = read = parsed(result)
    assert [verb for verb, _ in read] == ["harden", "audit", "compare", "audit"]
    expected = ModelOptions(
        arch="timm:resnet18",
        trust=True,
        pixel_range=(-1, 1),
        mean=(0.485, 0.456, 0.406),
        bgr=False,
        crop=224,
        class_order=("dog", "cat, black"),
    )
    for given in (harden, compare, again):
        assert (given["model"], given["data"]) == ("my models/it's; v2.pt", "../pet photos")
        assert (
            ModelOptions.parse({k: v for k, v in given.items() if k in ModelOptions.model_fields}) == expected
        )
    assert hardened["model"] == str(harden["out"]) == "runs/a-hardened.safetensors"
    assert hardened.keys() == {"model", "data", "out", "crop", "class_order", "attack", "baseline"}
    assert (harden["pool"], harden["watermark"], harden["key_file"]) == (
        "$HOME pool",
        True,
        "runs/a-secret.key",
    )
    assert hardened["baseline"] == "runs/a/"
    assert (again["pool"], list(again["attack"])) == ("$HOME pool", ["textures", "noise"])
    assert len({str(given["out"]) for _, given in read if "out" in given} | {"runs/a"}) == 5


def test_a_shell_reads_back_a_name_with_control_characters():
    name = "a\n$(b)\x1b猫'.onnx"
    script = 'cloneward() { printf %s "$2"; }; ' + commands(invoked(name))[0]
    assert subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode() == name


def test_advice_writes_over_nothing(tmp_path):
    (tmp_path / "out-hardened.safetensors").touch()
    assert Path(parsed(invoked(out=tmp_path / "out"))[0][1]["out"]) == tmp_path / "out-hardened-2.safetensors"
    assert str(parsed(invoked(out="."))[0][1]["out"]) == "audit-hardened.safetensors"


def test_an_endpoint_is_audited_again_with_no_secret_and_is_not_hardened():
    url = "https://models.example/v2/models/pets"
    typed = url.replace("//", "//ann:hunter2@hunter2@") + "?key=hunter2"
    options = {"token_env": "hunter2", "token_header": "X-Key", "max_queries": "50k"}
    result = photo_result([head_run()], name=url, invocation=record_invocation(typed, "pets", "out", options))
    ((verb, given),) = parsed(result)
    assert (verb, given["model"], given["token_header"], given["max_queries"]) == (
        "audit",
        url,
        "X-Key",
        "500k",
    )
    assert "hunter2" not in " ".join([result.model_dump_json(), render_report(result), *summary(result)])
    assert "password and query are left out" in render_report(result)


def test_the_name_of_the_tokens_variable_is_repeated(monkeypatch):
    monkeypatch.setenv("PETS_TOKEN", "hunter2")
    assert "--token-env PETS_TOKEN" in commands(invoked(token_env="PETS_TOKEN"))[-1]


def test_python_objects_get_python_calls():
    result = Result.model_validate_json(
        invoked(object(), pool=np.zeros((2, 8, 8)), crop=224).model_dump_json()
    )
    assert all(ast.parse(command) for command in commands(result))
    assert commands(result)[-1] == (
        "cloneward.audit(model, data='pets', pool=pool, crop=224, budget='100k', out='out-100k')"
    )


def test_the_defense_is_repeated_as_it_was_compared():
    settings = {"defense": ["decoy:mode=abstain"], "max_accuracy_drop": 1.0}
    invocation = record_invocation("m.onnx", "pets", "out", {"defense": ["decoy:mode=abstain", "meco"]})
    read = dict(reversed(parsed(full_result(["decoy"], settings=settings, invocation=invocation))))
    assert (read["harden"]["defense"], read["harden"]["max_accuracy_drop"]) == ("decoy:mode=abstain", "1")
    assert list(read["compare"]["defense"]) == ["decoy:mode=abstain", "meco"]


def test_a_defense_that_learns_from_no_pool_is_hardened_as_compared_and_its_thief_keeps_the_pool():
    invocation = record_invocation("m.onnx", "pets", "out", {"pool": "photos"})
    read = dict(reversed(parsed(full_result(["label-only"], invocation=invocation))))
    assert not {"watermark", "pool"} & read["harden"].keys()  # harden refuses to mark labels
    assert read["audit"]["pool"] == "photos"


@pytest.mark.parametrize("check", ["class-order", "preprocessing-ambiguous", "multi-label"])
def test_a_model_that_harden_would_refuse_is_to_be_mended_first(check):
    verdict = photo_result([head_run("field", 0.88)], checks=[Check(id=check, message="")]).verdict
    assert verdict.tone == "high" and verdict.paragraphs[-1].startswith("State") and not verdict.commands


def test_harden_is_not_pasted_without_training_images():
    result = photo_result([head_run("collage", 0.85), head_run("collage", 0.6, answers="label")])
    result = result.model_copy(update={"data": result.data.model_copy(update={"training_images": 0})})
    assert {verb for verb, _ in parsed(result)} == {"audit"}
    assert "training images" in result.verdict.paragraphs[-1]


@pytest.mark.parametrize(("defense", "exports"), [("decoy", True), ("grad2", False)])
def test_export_is_suggested_only_where_it_works(defense, exports):
    target = TargetResult(defense=defense, accuracy=0.898, exportable=exports)
    result = made_up_result([made_up_run(defense=defense)], target)
    verbs = [verb for verb, _ in parsed(result)]
    assert "serve" in verbs and ("export" in verbs) == exports
    assert next_steps(result)[0].text.startswith(f"Do not rely on {defense}")


def test_evidence_is_advised_only_where_it_can_be_kept():
    def advised(*defended, **settings):
        run = head_run("field", 0.88, defense="decoy" if defended else "none")
        verdict = photo_result([run], *defended).model_copy(update={"settings": settings}).verdict
        return " ".join([verdict.paragraphs[-1], *verdict.commands])

    decoy = TargetResult(defense="decoy", accuracy=0.898)
    assert advised(decoy, answers_for_evidence=1200).endswith("--keep-evidence")
    assert "about 1,200 answers" in advised(decoy, answers_for_evidence=1200)
    assert "evidence" not in advised(decoy, answers_for_evidence=None)
    assert not {"--watermark", "--keep-evidence"} & {*advised(gives_probabilities=False).split()}
    assert "cloneward serve" not in advised()  # only the hardened file shows whether it has tie-breaks
