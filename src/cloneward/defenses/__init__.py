"""Defenses against model extraction, in folders by kind."""

from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.settings import Registry

__all__ = ["DEFENSES", "Defense", "Guard", "Model", "Owner"]

DEFENSES = Registry[Defense](
    "defense",
    {
        "decoy": "cloneward.defenses.decoy.defense:Decoy",
        "watermark": "cloneward.defenses.watermark:Watermark",
        "meco": "cloneward.defenses.meco:Meco",
        "edm": "cloneward.defenses.edm:Edm",
        "misinformation": "cloneward.defenses.misinformation:Misinformation",
        "p-poison": "cloneward.defenses.output.poisoning:PPoison",
        "grad2": "cloneward.defenses.output.poisoning:Grad2",
        "modelguard-w": "cloneward.defenses.output.modelguard:ModelGuardW",
        "modelguard-s": "cloneward.defenses.output.modelguard:ModelGuardS",
        "randp": "cloneward.defenses.output.simple:RandP",
        "reverse-sigmoid": "cloneward.defenses.output.simple:ReverseSigmoid",
        "top-k": "cloneward.defenses.output.simple:TopK",
        "round": "cloneward.defenses.output.simple:Round",
        "label-only": "cloneward.defenses.output.simple:LabelOnly",
    },
)
