"""Defenses against model extraction, in folders by kind."""

from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.registry import Registry

__all__ = ["DEFENSES", "Defense", "Guard", "Model", "Owner"]

DEFENSES = Registry[Defense](
    "defense",
    {
        "decoy": "cloneward.defenses.gated.decoy.defense:Decoy",
        "watermark": "cloneward.defenses.watermark.defense:Watermark",
        "meco": "cloneward.defenses.retraining.meco.defense:Meco",
        "edm": "cloneward.defenses.retraining.edm:Edm",
        "misinformation": "cloneward.defenses.gated.misinformation:Misinformation",
        "p-poison": "cloneward.defenses.output.p_poison:PPoison",
        "grad2": "cloneward.defenses.output.grad2:Grad2",
        "modelguard-w": "cloneward.defenses.output.modelguard:ModelGuardW",
        "modelguard-s": "cloneward.defenses.output.modelguard:ModelGuardS",
        "randp": "cloneward.defenses.output.randp:RandP",
        "reverse-sigmoid": "cloneward.defenses.output.reverse_sigmoid:ReverseSigmoid",
        "top-k": "cloneward.defenses.output.truncation:TopK",
        "round": "cloneward.defenses.output.truncation:Round",
        "label-only": "cloneward.defenses.output.truncation:LabelOnly",
    },
)
