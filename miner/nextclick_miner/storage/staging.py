"""A write buffer over the miner's blobs."""

from collections.abc import Mapping

from nextclick_miner.storage.serialization import StoreError
from nextclick_miner.storage.store import PatternStore

PREFIX = "miner/"


class StagedStore:
    """Buffers changes so that they reach `store` in one batch. If `store` is None, all blobs stay in memory."""

    def __init__(self, store: PatternStore | None) -> None:
        self.store = store
        self._changes: dict[str, bytes | None] = {}

    def get(self, name: str) -> bytes | None:
        if PREFIX + name in self._changes or self.store is None:
            return self._changes.get(PREFIX + name)
        return self.store.get_blob(PREFIX + name)

    def __getitem__(self, name: str) -> bytes:
        if (data := self.get(name)) is None:
            raise StoreError(f"The store has lost {PREFIX}{name}; restore it from a backup")
        return data

    def __setitem__(self, name: str, data: bytes) -> None:
        self._changes[PREFIX + name] = data

    def __delitem__(self, name: str) -> None:
        if self.store is None:
            self._changes.pop(PREFIX + name, None)
        else:
            self._changes[PREFIX + name] = None

    def read_prefix(self, prefix: str) -> dict[str, bytes]:
        """Return every blob whose name starts with `prefix`, including uncommitted changes."""
        found: dict[str, bytes | None] = dict(self.store.iter_blobs(PREFIX + prefix) if self.store else ())
        found |= {name: data for name, data in self._changes.items() if name.startswith(PREFIX + prefix)}
        return {name.removeprefix(PREFIX): data for name, data in found.items() if data is not None}

    def commit(self, extra: Mapping[str, bytes | None]) -> None:
        if self.store is not None:
            self.store.write_blobs({**self._changes, **extra})
            self._changes = {}

    def copy_into(self, other: PatternStore, extra: Mapping[str, bytes | None]) -> None:
        replaced = dict.fromkeys(name for name, _ in other.iter_blobs(PREFIX))
        other.write_blobs(
            {**replaced, **{PREFIX + name: data for name, data in self.read_prefix("").items()}, **extra}
        )

    def detach_store(self) -> None:
        self._changes = {PREFIX + name: data for name, data in self.read_prefix("").items()}
        self.store = None
