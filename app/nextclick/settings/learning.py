"""The `[learning]` settings: when the model is trained."""

from msgspec import Struct

from nextclick.settings.durations import parse_duration_ms


class LearningSettings(Struct, frozen=True, kw_only=True):
    """Durations of event time. By default, each closed session is learned at once."""

    # Stop training this long after the first click.
    freeze_after: str = "never"
    # Train only at multiples of this interval since the Unix epoch, so "1d" is midnight UTC.
    update_every: str = "session"

    def __post_init__(self) -> None:
        _ = self.freeze_after_ms, self.update_every_ms

    @property
    def freeze_after_ms(self) -> int | None:
        return _parse_optional_duration("learning.freeze_after", self.freeze_after, "never")

    @property
    def update_every_ms(self) -> int | None:
        return _parse_optional_duration("learning.update_every", self.update_every, "session")


def _parse_optional_duration(key: str, text: str, disabled_value: str) -> int | None:
    return None if text == disabled_value else parse_duration_ms(key, text)
