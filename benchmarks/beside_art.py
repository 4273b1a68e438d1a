"""cloneward's pool thief beside ART's KnockoffNets on the panel's MobileNetV3, with the same pool.

    python benchmarks/beside_art.py OUT --pool PHOTOS

ART's clone is the model's own pretrained base, and it gets soft labels, AdamW and bfloat16. Each side has one
thread, and its seconds are the processor's. Finished rows are kept in OUT.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import panel
import timm
import torch
import torch.nn.functional as F
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import BlackBoxClassifier, PyTorchClassifier

import cloneward
from cloneward.data.load import open_data, open_images
from cloneward.files import write_atomically
from cloneward.reporting.tables.table import Table, to_markdown

BUDGET, EPOCHS = 2000, 5


class Clone(torch.nn.Module):
    """The base with a new head. Its batch norms keep ImageNet's statistics, which suit the test photos."""

    def __init__(self, classes, tuned):
        super().__init__()
        self.network = timm.create_model(panel.MOBILENET.network, pretrained=True, num_classes=classes)
        self.network.to(memory_format=torch.channels_last).requires_grad_(tuned)
        torch.nn.init.zeros_(self.network.get_classifier().requires_grad_().weight)

    def forward(self, images):
        return panel.logits_of(self.network.eval(), images)


def run_art(member, pool, body_rate):
    np.random.seed(0)
    torch.manual_seed(0)
    target = cloneward.load(member.model)
    shape, clone = tuple(target.shape), Clone(target.classes, tuned=body_rate > 0)
    head = [*clone.network.get_classifier().parameters()]
    body = [weight for weight in clone.parameters() if weight not in {*head}]
    optimiser = torch.optim.AdamW([{"params": body, "lr": body_rate}, {"params": head}], 3e-3, fused=True)
    # Given torch.nn.CrossEntropyLoss, ART would turn the soft labels into hard ones.
    thief = PyTorchClassifier(clone, F.cross_entropy, shape, target.classes, optimiser, device_type="cpu")
    victim = BlackBoxClassifier(lambda x: target(torch.from_numpy(x)).numpy(), shape, target.classes)
    attack = KnockoffNets(victim, 32, 32, EPOCHS, BUDGET, use_probability=True, verbose=False)
    attack.extract(open_images(pool, panel.PHOTO).floats().numpy(), thieved_classifier=thief)
    test = open_data(member.data, panel.PHOTO).test
    return BUDGET, float((thief.predict(test.floats().numpy(), 32).argmax(1) == test.labels.numpy()).mean())


def run_ours(member, pool, budget, **options):
    options |= {"attack": "collage", "answers": "probabilities", "workers": 1, "device": "cpu"}
    (run,) = cloneward.audit(member.model, member.data, pool=pool, budget=budget, **options).runs
    return budget, run.accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True)
    args, member, rows = parser.parse_args(), panel.member("grocery"), []
    torch.set_num_threads(1)
    cloneward.audit(member.model, member.data, dry_run=True)  # so that neither side pays for detection
    base = f"timm:{panel.MOBILENET.network}"
    attacks = {
        "ART, the head alone": partial(run_art, body_rate=0),
        "ART, every layer": partial(run_art, body_rate=3e-5),
        "cloneward, the base alone": partial(run_ours, budget=BUDGET // 2, backbone=base),
        "cloneward, its default backbones": partial(run_ours, budget=BUDGET // 2),
    }
    for name, attack in attacks.items():
        if not (kept := args.out / f"{name}.json").exists():
            started = time.process_time()
            write_atomically(kept, json.dumps([*attack(member, args.pool), time.process_time() - started]))
        queries, accuracy, seconds = json.loads(kept.read_text())
        rows.append([name, f"{queries:,}", f"{100 * accuracy:.1f}", f"{seconds:.0f}"])
    print(to_markdown(Table("", ["Attack", "Queries", "Clone accuracy, %", "Seconds"], rows)))


if __name__ == "__main__":
    main()
