"""Model-extraction attacks, in folders by what the attacker has."""

from cloneward.attacks.base import Attack, Attacker, Step
from cloneward.settings import Registry

__all__ = ["ATTACKS", "Attack", "Attacker", "Step"]

ATTACKS = Registry[Attack](
    "attack",
    {
        "scenes": "cloneward.attacks.photo:Scenes",
        "collage": "cloneward.attacks.photo:Collage",
        "remix": "cloneward.attacks.photo:Remix",
        "field": "cloneward.attacks.photo:FieldImages",
        "procedural": "cloneward.attacks.small_images:Procedural",
        "augment": "cloneward.attacks.small_images:Augment",
        "noise": "cloneward.attacks.small_images:Noise",
        "mega": "cloneward.attacks.data_free.mega:Mega",
        "dfme": "cloneward.attacks.data_free.dfme:Dfme",
        "maze": "cloneward.attacks.data_free.dfme:Maze",
        "dast": "cloneward.attacks.data_free.dast:Dast",
        "disguide": "cloneward.attacks.data_free.disguide:Disguide",
        "dfms-hl": "cloneward.attacks.data_free.dfms_hl:DfmsHl",
        "zsdb3kd": "cloneward.attacks.data_free.zsdb3kd:Zsdb3kd",
        "knockoff": "cloneward.attacks.with_images.knockoff:Knockoff",
        "knockoff-adaptive": "cloneward.attacks.with_images.knockoff:AdaptiveKnockoff",
        "jbda": "cloneward.attacks.with_images.jbda:Jbda",
        "decoy-aware": "cloneward.attacks.adaptive:DecoyAware",
        "decoy-search": "cloneward.attacks.adaptive:DecoySearch",
        "decoy-hide": "cloneward.attacks.adaptive:DecoyHide",
        "decoy-credit": "cloneward.attacks.adaptive:DecoyCredit",
    },
)
