"""Model-extraction attacks, one file each."""

from cloneward.attacks.base import Attack, Attacker, Step
from cloneward.registry import Registry

__all__ = ["ATTACKS", "Attack", "Attacker", "Step"]

ATTACKS = Registry[Attack](
    "attack",
    {
        "scenes": "cloneward.attacks.scenes:Scenes",
        "collage": "cloneward.attacks.collage:Collage",
        "remix": "cloneward.attacks.collage:Remix",
        "procedural": "cloneward.attacks.procedural:Procedural",
        "augment": "cloneward.attacks.augment:Augment",
        "noise": "cloneward.attacks.noise:Noise",
        "mega": "cloneward.attacks.mega:Mega",
        "dfme": "cloneward.attacks.dfme:Dfme",
        "maze": "cloneward.attacks.maze:Maze",
        "disguide": "cloneward.attacks.disguide:Disguide",
        "dfms-hl": "cloneward.attacks.dfms_hl:DfmsHl",
        "zsdb3kd": "cloneward.attacks.zsdb3kd:Zsdb3kd",
        "knockoff": "cloneward.attacks.knockoff:Knockoff",
        "knockoff-adaptive": "cloneward.attacks.knockoff_adaptive:AdaptiveKnockoff",
        "jbda": "cloneward.attacks.jbda:Jbda",
        "decoy-aware": "cloneward.attacks.decoy_aware:DecoyAware",
    },
)
