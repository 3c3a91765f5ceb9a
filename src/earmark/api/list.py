"""`earmark list`."""

from earmark.studies.registry_listing import RegistryListing


def list() -> RegistryListing:
    """Return the triggers, models and defenses that can be named, with their settings."""
    return RegistryListing.from_registries()
