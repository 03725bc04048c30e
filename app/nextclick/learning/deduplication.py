"""Deduplicates learned clicks by anonymous fingerprints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain, compress
from zlib import crc32

import msgspec
import numpy as np

from nextclick.settings.schema import Overlap
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError
from nextclick_streams.events import CLICK_TYPES, Click, Session, compute_source_hash
from nextclick_streams.formats import decode_versioned

FORMAT = 1
MAX_FINGERPRINTS = 8_000_000
_BLOCK_CLICKS = 32_768
_HEADER, _BLOCKS = "ledger/header", "ledger/block/"
_TYPE_CODES: dict[str, int] = {name: number for number, name in enumerate(CLICK_TYPES)}
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


class _TimeRange(msgspec.Struct, array_like=True):
    first: int
    last: int


class _DeduplicatorHeader(msgspec.Struct):
    format: int
    spans: dict[int, _TimeRange]
    unlisted: _TimeRange | None


class ClickDeduplicator:
    """Stores click fingerprints in sorted blocks, each with its event-time range."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}
        self._time_ranges: dict[int, _TimeRange] = {}
        self._dirty_blocks: set[int] = set()
        # The event-time range of learned clicks whose fingerprints were evicted.
        self._evicted_range: _TimeRange | None = None
        self._skipped_range: _TimeRange | None = None

    def deduplicate_sessions(self, sessions: Sequence[Session]) -> list[Session]:
        """Return `sessions` without previously learned clicks, and record the remaining clicks as learned."""
        timed = [session for session in sessions if session.times]
        if not timed:
            return list(sessions)
        fingerprints, times = _fingerprint_sessions(timed)
        new = (self._count_matches(fingerprints, times) == 0) & ~self._is_skipped(times)
        if new.any():
            self._add_fingerprints(fingerprints[new], times[new])
        if new.all():
            return list(sessions)
        parts = iter(np.split(new, np.cumsum([len(session.items) for session in timed])))
        return [
            _select_clicks(session, next(parts).tolist()) if session.times else session
            for session in sessions
        ]

    def create_duplicate_filter(self, unlearned: Sequence[Session] = ()) -> DuplicateFilter:
        """Return a filter for the clicks learned so far and those in `unlearned`."""
        deduplicator = ClickDeduplicator()
        deduplicator._blocks, deduplicator._time_ranges = dict(self._blocks), dict(self._time_ranges)
        deduplicator._skipped_range = self._skipped_range
        deduplicator.deduplicate_sessions(unlearned)
        return DuplicateFilter(deduplicator)

    def check_overlap(self, first: int, last: int, overlap: Overlap) -> None:
        """Apply the `overlap` policy to an input with timestamps from `first` to `last`.

        Call before ingesting it. Raising `UserError` leaves the state unchanged.
        """
        time_range = self._evicted_range
        if time_range is None or last < time_range.first or first > time_range.last or overlap == "learn":
            return
        if overlap == "refuse":
            raise UserError(
                f"Clicks from {_format_timestamp(time_range.first)} to {_format_timestamp(time_range.last)} "
                "were learned before, and this input "
                "has clicks from that time. nextclick cannot tell whether they are the same ones. "
                "Add --set overlap=skip if they are, or --set overlap=learn if they are new. Nothing was changed."
            )
        self.skip_evicted_range()

    def skip_evicted_range(self) -> None:
        """Treat every click in the evicted time range as already learned."""
        self._skipped_range = self._evicted_range

    def extend_evicted_range(self, first: int, last: int) -> None:
        time_range = self._evicted_range or _TimeRange(first, last)
        self._evicted_range = _TimeRange(min(time_range.first, first), max(time_range.last, last))

    def get_sizes(self) -> dict[str, int]:
        return {"click_fingerprints": sum(map(len, self._blocks.values()))}

    def get_changed_blobs(self, store: PatternStore, full_snapshot: bool) -> dict[str, bytes | None]:
        """Return the blobs changed since `mark_saved`.

        With `full_snapshot`, return all blobs and delete the others in `store`.
        """
        numbers = self._blocks if full_snapshot else self._dirty_blocks
        blobs = {f"{_BLOCKS}{n}": self._blocks[n].tobytes() if n in self._blocks else None for n in numbers}
        replaced = dict.fromkeys(name for name, _ in store.iter_blobs(_BLOCKS)) if full_snapshot else {}
        return (
            replaced
            | blobs
            | {
                _HEADER: msgspec.json.encode(
                    _DeduplicatorHeader(FORMAT, self._time_ranges, self._evicted_range)
                )
            }
        )

    def mark_saved(self) -> None:
        self._dirty_blocks = set()

    def load_state(self, store: PatternStore) -> bool:
        """Load the fingerprints from `store`. Return False if it has none."""
        if (data := store.get_blob(_HEADER)) is None:
            return False
        header = decode_versioned(data, _DeduplicatorHeader, FORMAT, "The list of learned clicks")
        self._time_ranges, self._evicted_range = header.spans, header.unlisted
        self._blocks = {
            n: np.frombuffer(store.get_blob(f"{_BLOCKS}{n}") or b"", np.uint64) for n in self._time_ranges
        }
        return True

    def _count_matches(self, fingerprints: np.ndarray, times: np.ndarray) -> np.ndarray:
        counts, first, last = np.zeros(len(fingerprints), np.int64), int(times.min()), int(times.max())
        for number, time_range in self._time_ranges.items():
            # Fingerprints have a time resolution of 1 second.
            if time_range.first - 1000 < last and first < time_range.last + 1000:
                block = self._blocks[number]
                counts += block.searchsorted(fingerprints, "right") - block.searchsorted(fingerprints)
        return counts

    def _is_skipped(self, times: np.ndarray) -> np.ndarray:
        time_range = self._skipped_range or _TimeRange(0, -1)
        return (time_range.first <= times) & (times <= time_range.last)

    def _add_fingerprints(self, fingerprints: np.ndarray, times: np.ndarray) -> None:
        number, time_range = max(self._blocks, default=0), _TimeRange(int(times.min()), int(times.max()))
        if number in self._blocks and len(self._blocks[number]) < _BLOCK_CLICKS:
            fingerprints = np.concatenate([self._blocks[number], fingerprints])
            time_range = _TimeRange(
                min(time_range.first, self._time_ranges[number].first),
                max(time_range.last, self._time_ranges[number].last),
            )
        else:
            number += 1
        self._blocks[number], self._time_ranges[number] = np.sort(fingerprints, kind="stable"), time_range
        self._dirty_blocks.add(number)
        while len(self._blocks) > 1 and self.get_sizes()["click_fingerprints"] > MAX_FINGERPRINTS:
            del self._blocks[oldest := min(self._blocks)]
            dropped = self._time_ranges.pop(oldest)
            self.extend_evicted_range(dropped.first, dropped.last)
            self._dirty_blocks.add(oldest)


class DuplicateFilter:
    """Detects already learned clicks in an input. A fingerprint learned n times matches its first n occurrences."""

    def __init__(self, deduplicator: ClickDeduplicator) -> None:
        self._deduplicator = deduplicator
        self._match_counts: Counter[int] = Counter()

    def compute_new_mask(self, clicks: Sequence[Click]) -> list[bool]:
        deduplicator = self._deduplicator
        if not clicks or not (deduplicator._blocks or deduplicator._skipped_range):
            return [True] * len(clicks)
        source_hashes = [compute_source_hash(click.session_id, click.visitor_id) for click in clicks]
        times = np.array([click.timestamp for click in clicks])
        types = [_TYPE_CODES.get(click.type, -1) for click in clicks]
        fingerprints = _compute_fingerprints(
            np.array(source_hashes), (click.item_id for click in clicks), np.array(types), times
        )
        counts, new = deduplicator._count_matches(fingerprints, times), ~deduplicator._is_skipped(times)
        for index in np.flatnonzero(counts).tolist():
            self._match_counts[fingerprint := int(fingerprints[index])] += 1
            new[index] &= self._match_counts[fingerprint] > counts[index]
        return new.tolist()


def _fingerprint_sessions(sessions: Sequence[Session]) -> tuple[np.ndarray, np.ndarray]:
    source_hashes = np.repeat(
        [session.mark for session in sessions], [len(session.items) for session in sessions]
    )
    times = np.fromiter(chain.from_iterable(session.times for session in sessions), np.int64)
    types = np.frombuffer(
        b"".join(session.types or bytes(len(session.items)) for session in sessions), np.uint8
    )
    items = chain.from_iterable(session.items for session in sessions)
    return _compute_fingerprints(source_hashes, items, types, times), times


def _compute_fingerprints(
    source_hashes: np.ndarray, items: Iterable[str], types: np.ndarray, times: np.ndarray
) -> np.ndarray:
    item_hashes = np.fromiter(map(crc32, map(str.encode, items)), np.int64, len(source_hashes))
    # Truncate to seconds, because two exports of one log often differ in precision.
    parts = np.stack([source_hashes, item_hashes, times // 1000 * len(CLICK_TYPES) + types], axis=1)
    return parts.astype(np.uint64) @ _HASH_MULTIPLIERS


def _select_clicks(session: Session, kept: list[bool]) -> Session:
    items, types, times = (
        compress(session.items, kept),
        compress(session.types, kept),
        compress(session.times, kept),
    )
    return msgspec.structs.replace(session, items=list(items), types=bytes(types), times=tuple(times))


def _format_timestamp(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp / 1000, UTC):%Y-%m-%d %H:%M} UTC"
