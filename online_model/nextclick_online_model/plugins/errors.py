"""The exception for invalid plugin models."""


class PluginError(ValueError):
    """A plugin error whose message names the model, the cause and the fix."""
