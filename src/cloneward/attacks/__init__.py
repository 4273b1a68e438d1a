"""Model-extraction attacks, in folders by what the attacker has."""

from cloneward.attacks.base import Attack, Attacker, Step
from cloneward.attacks.distil import Distillation
from cloneward.registry import Registry

__all__ = ["ATTACKS", "Attack", "Attacker", "Distillation", "Step"]

ATTACKS = Registry[Attack](
    "attack",
    {
        "scenes": "cloneward.attacks.data_free.scenes:Scenes",
        "collage": "cloneward.attacks.public_data.collage:Collage",
        "remix": "cloneward.attacks.few_shot.remix:Remix",
        "procedural": "cloneward.attacks.data_free.procedural.attack:Procedural",
        "augment": "cloneward.attacks.few_shot.augment:Augment",
        "noise": "cloneward.attacks.data_free.noise:Noise",
        "mega": "cloneward.attacks.data_free.mega:Mega",
        "dfme": "cloneward.attacks.data_free.dfme:Dfme",
        "maze": "cloneward.attacks.data_free.maze:Maze",
        "dast": "cloneward.attacks.data_free.dast:Dast",
        "disguide": "cloneward.attacks.data_free.disguide:Disguide",
        "dfms-hl": "cloneward.attacks.data_free.dfms_hl.attack:DfmsHl",
        "zsdb3kd": "cloneward.attacks.data_free.zsdb3kd.attack:Zsdb3kd",
        "knockoff": "cloneward.attacks.public_data.knockoff:Knockoff",
        "knockoff-adaptive": "cloneward.attacks.public_data.knockoff_adaptive:AdaptiveKnockoff",
        "jbda": "cloneward.attacks.few_shot.jbda:Jbda",
        "decoy-aware": "cloneward.attacks.adaptive.decoy_aware.attack:DecoyAware",
        "decoy-search": "cloneward.attacks.adaptive.decoy_search:DecoySearch",
        "decoy-hide": "cloneward.attacks.adaptive.decoy_hide:DecoyHide",
    },
)
