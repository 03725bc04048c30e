"""Detects bot sessions. They receive recommendations, but are excluded from learning."""

from itertools import pairwise

from nextclick_streams.events import VIEW, Session

# Only views count: a wholesale order may have hundreds of line items with one timestamp.
MAX_VIEWS = 199
MAX_ITEMS_VIEWED = 150
# Rate rule: at least MIN_RATE_VIEWS views, with a mean interval below MIN_MS_PER_VIEW.
MIN_RATE_VIEWS, MIN_MS_PER_VIEW = 40, 1500
# Regularity rule: at least MIN_REGULAR_VIEWS views, with a max/min interval ratio of at most MAX_INTERVAL_RATIO.
MIN_REGULAR_VIEWS, MAX_INTERVAL_RATIO = 80, 1.25


def is_bot(session: Session) -> bool:
    if len(session.items) < MIN_RATE_VIEWS:
        return False
    views = [index for index, kind in enumerate(session.types or bytes(len(session.items))) if kind == VIEW]
    distinct = len({session.items[index] for index in views})
    if len(views) > MAX_VIEWS or distinct > MAX_ITEMS_VIEWED:
        return True
    if len(views) < MIN_RATE_VIEWS or not session.times:
        return False
    intervals = [
        later - earlier for earlier, later in pairwise(sorted(session.times[index] for index in views))
    ]
    # In date-only logs all intervals are 0, so the rate is unknown.
    too_fast = 0 < sum(intervals) < MIN_MS_PER_VIEW * len(intervals)
    # Synthetic timestamps are regular too, but human sessions contain repeated items or purchases.
    only_new_views = distinct == len(session.items) >= MIN_REGULAR_VIEWS
    return too_fast or (only_new_views and 0 < max(intervals) <= MAX_INTERVAL_RATIO * min(intervals))
