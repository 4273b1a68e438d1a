"""This goes once nothing imports it."""

from cloneward.attacks.photo import FieldImages as FieldImages
