"""Settings for programs that call `nextclick.evaluation`."""

from nextclick.settings import Settings, load_settings

__all__ = ["Settings", "load_settings"]
