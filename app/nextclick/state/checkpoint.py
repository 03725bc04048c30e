"""The identity of a checkpoint, which every part of a state directory records."""

import secrets
from pathlib import Path
from typing import Any

import msgspec

from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned

FORMAT = 1


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    number: int = 0
    # Distinguishes checkpoints of equal number. Empty in a new directory, and in one from release 0.2.0 or earlier.
    token: str = ""
    # The last journal record and the last report log entry that it includes.
    journal_position: int = 0
    report_offset: int = 0
    # A learner on Kafka has neither: the workers' shards hold the visitors, and RocksDB holds all results.
    has_journal: bool = True
    has_results_database: bool = False

    @classmethod
    def from_store(cls, store: PatternStore) -> Checkpoint:
        if data := store.get_blob("checkpoint"):
            return decode_versioned(data, cls, FORMAT, "The checkpoint")
        number, position = (int(store.get_blob(name) or 0) for name in ("saves", "journal"))
        return cls(number=number, journal_position=position)

    def create_successor(self, **fields: Any) -> Checkpoint:
        fields = {"has_journal": True, "has_results_database": True} | fields
        return msgspec.structs.replace(self, number=self.number + 1, token=secrets.token_hex(8), **fields)


class WorkerSnapshot(msgspec.Struct):
    """The worker's part of `checkpoint`. It has no visitor ids: those are staged in the journal."""

    checkpoint: Checkpoint
    blobs: dict[str, bytes | None]


class InconsistentStateError(UserError):
    """A part of a state directory is missing, or belongs to another checkpoint."""

    def __init__(self, directory: Path, problem: str) -> None:
        super().__init__(
            f"{directory} is inconsistent: {problem}. Restore it from a copy made by `nextclick backup`, or keep "
            f"what is left with: nextclick backup --state {directory} --out NEW_DIRECTORY --salvage"
        )
