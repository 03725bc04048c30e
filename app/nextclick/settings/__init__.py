"""The settings schema, and the merging and validation of its layers."""

from nextclick.settings.durations import parse_duration_ms
from nextclick.settings.http import HttpSettings
from nextclick.settings.layers import load_settings
from nextclick.settings.rules import MAX_K
from nextclick.settings.schema import Settings
from nextclick.settings.validation import convert_validated, suggest_name

__all__ = [
    "MAX_K",
    "HttpSettings",
    "Settings",
    "convert_validated",
    "load_settings",
    "parse_duration_ms",
    "suggest_name",
]
