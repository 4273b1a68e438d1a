"""Wrappers that give every kind of model one interface, and the Oracle that meters it."""

from cloneward.targets.base import Target
from cloneward.targets.oracle import Oracle

__all__ = ["Oracle", "Target"]
