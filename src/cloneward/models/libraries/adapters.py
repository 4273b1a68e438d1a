"""This goes once nothing imports it."""

from cloneward.models.libraries.hub import has_adapter as has_adapter
