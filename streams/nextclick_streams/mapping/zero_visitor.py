"""Detects whether visitor id `0` is one visitor, as in a dataset with numeric ids, or all guests."""

from collections.abc import Mapping

from msgspec import Struct, field, structs

from nextclick_streams.events import Click

# This many session starts within one session gap indicate more than one visitor.
_SHARED_SESSION_COUNT = 4
# With fewer other visitors, their ids and click counts are not informative.
_MIN_VISITORS = 10
_MAX_CLICK_COUNT_RATIO = 5
_MAX_ID_GAP_RATIO = 20
_MAX_DIGITS = 38


class ZeroVisitorDetector(Struct, omit_defaults=True):
    """Detector state, persisted with the sessions. It contains only counts and timestamps."""

    # Session counts of other visitors, with numeric and with non-numeric ids.
    numeric_id_count: int = field(default=0, name="numbered")
    text_id_count: int = field(default=0, name="named")
    # Start timestamps of the latest sessions of visitor `0`.
    start_times: tuple[int, ...] = field(default=(), name="starts")
    # Whether `0` has concurrent sessions, or is unlike the other numeric ids.
    is_outlier: bool = field(default=False, name="crowded")

    @staticmethod
    def from_click_counts(click_counts: Mapping[str, int]) -> ZeroVisitorDetector:
        """Return the state for a file, whose visitors and their `click_counts` are all known in advance."""
        others = {visitor_id: count for visitor_id, count in click_counts.items() if visitor_id != "0"}
        numbers = [int(visitor_id) for visitor_id in others if _is_numeric(visitor_id)]
        is_outlier = len(numbers) >= _MIN_VISITORS and (
            min(numbers) > _MAX_ID_GAP_RATIO * (max(numbers) - min(numbers)) / len(numbers)
            or click_counts["0"] > _MAX_CLICK_COUNT_RATIO * max(others.values())
        )
        return ZeroVisitorDetector(len(numbers), len(others) - len(numbers), is_outlier=is_outlier)

    @property
    def is_shared(self) -> bool:
        return self.is_outlier or self.text_id_count > self.numeric_id_count

    def count_session(self, click: Click, gap_ms: int) -> None:
        """Update the counts from `click`, which must be the first click of a session."""
        if click.visitor_id == "0":
            self.start_times = (*self.start_times[1 - _SHARED_SESSION_COUNT :], click.timestamp)
            self.is_outlier |= (
                len(self.start_times) == _SHARED_SESSION_COUNT
                and max(self.start_times) - min(self.start_times) < gap_ms
            )
        elif click.visitor_id and _is_numeric(click.visitor_id):
            self.numeric_id_count += 1
        elif click.visitor_id:
            self.text_id_count += 1

    def remove_visitor_id(self, click: Click, serial: int) -> Click:
        """Return `click` with `user_id` as its visitor id.

        Without a session id or user id, it gets a unique session id derived from `serial`.
        """
        session_id = click.session_id or (None if click.user_id else f"0/{click.timestamp}/{serial}")
        return structs.replace(click, visitor_id=click.user_id, session_id=session_id)


def _is_numeric(visitor_id: str) -> bool:
    return visitor_id.isdecimal() and len(visitor_id) <= _MAX_DIGITS
