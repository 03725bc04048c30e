"""Exceptions that are reported to the user without a traceback."""


class UserError(ValueError):
    """Invalid input or settings. The message states the location, the cause and the fix."""


class Interrupted(Exception):
    """A command was interrupted after saving its state. The message states how to resume."""
