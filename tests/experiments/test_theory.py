"""The scripts that check the papers' derivations."""

import runpy
import subprocess
from pathlib import Path

import torch

from cloneward.defenses.meco import Meco
from cloneward.experiments.spec import read_experiment
from cloneward.randomness import generator

SCRIPTS = Path(__file__).parents[2] / "experiments"


def test_only_the_white_box_gradient_of_cross_entropy_survives_convergence(target):
    norms = runpy.run_path(str(SCRIPTS / "mega_appendix_a.py"))["gradient_norms"]
    far, near = (torch.tensor(norms(target, distance, 0)) for distance in (0.3, 0.0003))
    torch.testing.assert_close(near[0], near[1])
    assert (near[:3] < 0.01 * far[:3]).all() and near[3] > 0.2 * far[3]


def test_bias_and_noise_leave_an_excess_loss_within_the_bound():
    descend, rng = runpy.run_path(str(SCRIPTS / "meco_theorem_12_5.py"))["descend"], generator(0)
    features = torch.randn(40, 5, generator=rng).double()
    clean = features[:, :3].softmax(1)
    served = (features[:, :3] + 2 * torch.randn(8, 40, 3, generator=rng)).softmax(2)
    exact, noisy = (descend(features, clean, answers, rng) for answers in (clean[None], served))
    assert exact.excess_loss == exact.bias == exact.noise == 0
    assert noisy.bias > 0 and noisy.noise > 0 and 1e-3 < noisy.excess_loss < noisy.bound
    assert noisy.step_holds == 1 > noisy.holds_without_bias


def test_the_lemma_is_checked_for_each_code(target):
    rises, assumed, *_ = runpy.run_path(str(SCRIPTS / "mega_lemma_1.py"))["shares"](target, 1000, 0)
    assert 0 < rises < 100 and 0 < assumed < 100


def test_the_terms_of_the_flow_add_up_and_only_a_gradient_raises_the_loss(target, dataset):
    script, guard = runpy.run_path(str(SCRIPTS / "meco_robust_step.py")), Meco(strength=0.1).build(target)
    points, gradients = torch.randn(2, 6, 5, generator=generator(0))
    *parts, whole = (term(points, gradients) for term in script["TERMS"].values())
    torch.testing.assert_close(sum(parts), whole)
    images, labels = 0.45 + 0.1 * dataset.train.floats(slice(32)), dataset.train.labels[:32]
    none, own, _, repulsion, _ = (
        script["effect"](guard, images, labels, term, generator(0))[1] for term in script["TERMS"].values()
    )
    assert own > none >= repulsion


def test_the_papers_command_covers_every_file_and_goes_on_after_a_failure(tmp_path, monkeypatch):
    script, commands = runpy.run_path(str(SCRIPTS / "papers.py")), []
    assert {name for name, _ in script["ORDER"]} == {path.stem for path in SCRIPTS.glob("*.toml")}
    assert all(read_experiment(SCRIPTS / f"{name}.toml", scale) for name, scale in script["ORDER"])

    def run(command, check):
        commands.append(command)
        return subprocess.CompletedProcess(command, int(len(commands) == 1))

    monkeypatch.setattr(subprocess, "run", run)
    assert script["run_all"](tmp_path, ["--dry-run"]) == ["meco-figure-5-headline"]
    assert [command[-1] for command in commands] == ["--dry-run"] * len(script["ORDER"])
