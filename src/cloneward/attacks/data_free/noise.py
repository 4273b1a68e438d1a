"""This goes once nothing imports it."""

from cloneward.attacks.data_free.procedural import Noise as Noise
