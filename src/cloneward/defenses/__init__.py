"""Defenses against model extraction, one file each."""

from cloneward.defenses.base import Defense, Guard, Owner
from cloneward.registry import Registry

__all__ = ["DEFENSES", "Defense", "Guard", "Owner"]

DEFENSES = Registry[Defense](
    "defense",
    {
        "decoy": "cloneward.defenses.decoy:Decoy",
        "meco": "cloneward.defenses.meco:Meco",
        "edm": "cloneward.defenses.edm:Edm",
        "misinformation": "cloneward.defenses.misinformation:Misinformation",
        "p-poison": "cloneward.defenses.p_poison:PPoison",
        "grad2": "cloneward.defenses.grad2:Grad2",
        "randp": "cloneward.defenses.randp:RandP",
        "reverse-sigmoid": "cloneward.defenses.reverse_sigmoid:ReverseSigmoid",
        "top-k": "cloneward.defenses.truncation:TopK",
        "round": "cloneward.defenses.truncation:Round",
        "label-only": "cloneward.defenses.truncation:LabelOnly",
    },
)
