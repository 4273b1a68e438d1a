"""What `verify` says of clones, of a reseller, and of an innocent model whose accuser cheats.

python benchmarks/verify.py [--only NAME ...]
"""

import argparse
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import panel
import torch

import cloneward
from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError
from cloneward.evaluation.wording import MISSING, p_value_text
from cloneward.exporting.export import manifest_of
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.ridge import solve_ridge
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.storage.model_file import save_model
from cloneward.storage.weights import read_safetensors
from cloneward.targets.oracle import centred_logits
from cloneward.verification.probes import Keyed, ProbeSources, as_bytes, choose_probes
from cloneward.verification.record import is_strong
from cloneward.verification.statistics import Replies, mark_direction
from cloneward_runtime.state import State
from cloneward_runtime.ties import Evidence

BUDGET, MOST_STOLEN, ACCOUNTS, HONEST = 200, 1900, 10, 2
FINDINGS = {False: "trained", True: "reseller", None: "depends"}


def send(hardened, place, client, pixels, outputs=None):
    """Return the replies of a server that keeps evidence."""
    names = manifest_of(hardened).class_names
    with closing(State(place)) as state:
        evidence, outputs = Evidence(state, hardened.ties, names), outputs or hardened.outputs(pixels.numpy())
        with state.transaction():
            return torch.from_numpy(
                evidence.break_ties(client, pixels.numpy(), outputs, np.ones(len(pixels), bool))
            )


def head(embed, features, targets, penalty):
    centre, mean = features.mean(0), targets.mean(0)
    weights = solve_ridge(features - centre, targets - mean, penalty)
    return lambda images: (embed(images).float() - centre) @ weights + mean


def bend(file, data, reference, bent):
    """Turn the axes towards the mark, and write that file as it is and in the dress of release 0.1.0."""
    hardened, test = cloneward.load(file), read_safetensors(file)[0]["test"]
    mark, probes = (
        hardened.guard,
        choose_probes(Keyed.of(hardened), ProbeSources.gather(data, None), BUDGET, False),
    )
    answers = torch.cat([reference(batch) for batch in probes.images.batches()]).softmax(1)
    left, _, right = torch.linalg.svd(
        mark_direction(probes, Replies.of(probes, answers)) @ mark.weights_of(None).T
    )
    mark.axes.copy_(mark.axes * mark.gains @ (left @ right).float())
    mark.gains.fill_(1)
    for path, terms in zip(bent, (test, {"version": 1, "data": test["data"]}), strict=True):
        save_model(hardened, path, test=terms)


def cases(member, folder):
    (folder / "key").write_text("the benchmark's own key")
    file, state, filled = folder / "marked.safetensors", folder / "state", folder / "filled"
    cloneward.harden(
        member.model, member.data, file, defense="watermark", key_file=folder / "key", **member.flags
    )
    hardened = cloneward.load(file)
    data = open_data(member.data, hardened.resizing)
    parts = open_images(member.customers, hardened.resizing)[:MOST_STOLEN], data.test
    labels = torch.cat([part.labels for part in parts])[:MOST_STOLEN]
    pixels = torch.cat([as_bytes(batch) for part in parts for batch in part[: len(labels)].batches()])[
        : len(labels)
    ]

    served, accounts = torch.empty(len(labels), hardened.classes), ACCOUNTS + HONEST
    for number in range(accounts):
        name = f"{'thief' if number < ACCOUNTS else 'honest'} {number}"
        for rows in torch.arange(number, len(labels), accounts).split(8):
            outputs = hardened.outputs(pixels[rows].numpy())
            served[rows] = send(hardened, state, name, pixels[rows], outputs)
            accuses = (served[rows].argmax(1) == labels[rows]).numpy()
            if accuses.any():
                send(hardened, filled, "victim", pixels[rows][accuses], outputs.rows(accuses))

    embed = Embedder((BackboneSpec.choose("hf:timm/resnet18.a1_in1k", hardened.shape),))
    features, stolen = embed.all(Images(pixels)).float(), torch.arange(len(labels)) % accounts < ACCOUNTS
    one_hot = 10 * torch.eye(hardened.classes)
    of_labels = head(embed, features[stolen], one_hot[served[stolen].argmax(1)], 0.01)
    of_scores = head(embed, features[stolen], centred_logits(served[stolen]), 0.1)
    innocent, reference = (head(embed, features[half::2], one_hot[labels[half::2]], 0.1) for half in (0, 1))
    same_photos, live = head(embed, features, one_hot[labels], 0.01), shutil.copytree(state, folder / "live")
    bend(file, data, reference, bent := [folder / "bent.safetensors", folder / "old.safetensors"])

    def labelling(model):
        return lambda images: model(images).argmax(1)

    reseller = labelling(lambda images: send(hardened, live, "reseller", as_bytes(images)))
    yield "A clone of labels, showing labels", file, labelling(of_labels), None, state
    yield "A clone of scores", file, of_scores, data, state
    yield "A reseller, showing labels", file, reseller, None, state
    yield "Innocent, of the same photos", file, labelling(same_photos), None, state
    yield "The same, with a filled state", file, labelling(same_photos), None, filled
    yield "Innocent, with bent axes", bent[0], innocent, data, None
    yield "The same, dressed as 0.1.0", bent[1], innocent, data, None


def outcome(file, suspect, data, state):
    try:
        found = cloneward.verify(file, suspect, data, state=state, budget=BUDGET, pixel_range=(0, 1))
    except InputError as error:
        if "was not drawn" not in str(error):
            raise
        return ["refused", *[MISSING] * 4]
    best = max(found.tests, key=lambda test: (test.of != "together", test.z))
    finding = FINDINGS[found.forwards] if is_strong(found.p_value) else "void" if best.is_void else "none"
    control = MISSING if best.control_p_value is None else p_value_text(best.control_p_value)
    thieves = sum(name.startswith("thief") for name in found.accounts)
    named = f"{thieves} + {len(found.accounts) - thieves}"
    return [finding, p_value_text(found.p_value), f"{best.z:.1f}", control, named]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["grocery", "flowers"])
    rows = []
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            rows += [
                [name, case, *outcome(*given)] for case, *given in cases(panel.member(name), Path(folder))
            ]
    header = ["Model", "Suspect", "Finding", "p-value", "Best score", "Its control", "Thieves + others named"]
    print(to_markdown(Table("", header, rows)))


if __name__ == "__main__":
    with torch.no_grad():
        main()
