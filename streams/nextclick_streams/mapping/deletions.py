"""Resolves a deletion to an item id. A deletion often has only the row's primary key, which may differ from it."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.entry_layout import EntryLayout
from nextclick_streams.mapping.envelopes import strip_schema
from nextclick_streams.mapping.paths import Path
from nextclick_streams.mapping.placeholders import ITEM_PLACEHOLDERS
from nextclick_streams.mapping.values import Rejected, convert_id, format_value
from nextclick_streams.registry import RegistryDecoder, is_framed

# The key format of Kafka Connect's StringConverter.
_STRUCT = re.compile(r"Struct\{(.*)\}", re.DOTALL)
_STRUCT_FIELD = re.compile(r"(\w+)=(.*?)(?:,(?=\w+=)|$)", re.DOTALL)
_HINT = "key the messages by the item's id, or send the whole row (REPLICA IDENTITY FULL)"
_MAX_KEY_CHARACTERS = 5_000
_MAX_KEYS = 5_000_000
_MAX_DELETED_KEYS = 100_000

# The message key, or the row's `id` if the message has no key.
RowKey = bytes | str


class DeletionResolver:
    """Maps row keys to item ids where they differ. It must receive a source's rows in order."""

    def __init__(
        self, get_layout: Callable[[tuple[str, ...]], EntryLayout], registry: RegistryDecoder
    ) -> None:
        self._get_layout, self._registry = get_layout, registry
        self._item_ids_by_key: OrderedDict[RowKey, str] = OrderedDict()
        # Keys that equal their row's item id.
        self._item_keys: set[RowKey] = set()
        # The tombstone that follows a delete event must be a no-op.
        self._deleted_keys: OrderedDict[RowKey, None] = OrderedDict()
        self._row_counts = Counter[str]()
        # The item id paths of the last row, and whether its key differed from its item id.
        self._id_paths: tuple[Path, ...] | None = None
        self._keys_differ = False

    def record_row(
        self, item_id: str, layout: EntryLayout, row: dict[str, Any], key: bytes | None, is_change: bool
    ) -> list[CatalogEntry]:
        """Record the key of `row`. If a change event altered its item id, return a deletion of the previous id."""
        row_key = key or (_get_primary_key(row) if is_change else None)
        if row_key is None:
            return []
        self._id_paths = layout.item_id
        try:
            self._keys_differ = item_id != self._extract_id_from_key(row_key)
        except Rejected:
            self._keys_differ = True
        deletions = self._assign_key(row_key, item_id if self._keys_differ else None)
        (self._item_keys.discard if self._keys_differ else self._item_keys.add)(row_key)
        return [entry for entry in deletions if is_change and entry.item_id != item_id]

    def get_item_id(self, key: RowKey) -> str | None:
        return "" if key in self._deleted_keys else self._item_ids_by_key.get(key)

    def restore_key(self, key: RowKey, item_id: str | None) -> None:
        self._keys_differ |= item_id is not None
        self._assign_key(key, item_id)

    def resolve_deletion(self, before: Any, key: bytes | None) -> list[CatalogEntry]:
        before = before if isinstance(before, dict) else {}
        row_key = key or _get_primary_key(before)
        if row_key is not None and self.get_item_id(row_key) is not None:
            return self._assign_key(row_key, "")
        if row_key in self._item_keys:
            self._item_keys.remove(row_key)
            return [_build_deletion(self._extract_id_from_key(row_key))]
        item_id = self._extract_id_from_row(before)
        # PostgreSQL sends 0 for a numeric column that is not in the replica identity.
        if item_id and not (item_id == "0" and self._keys_differ):
            if key and self._keys_differ:
                self._assign_key(key, "")
            return [_build_deletion(item_id)]
        if row_key is None:
            raise Rejected(f"a deletion names no item; {_HINT}", "no item_id")
        if key and not self._keys_differ and (item_id := self._extract_id_from_key(key)):
            return [_build_deletion(item_id)]
        raise Rejected(
            f"a deletion's key {format_value(row_key)} is no item id, and no earlier row had it; {_HINT}",
            "unknown key",
        )

    def _assign_key(self, key: RowKey, item_id: str | None) -> list[CatalogEntry]:
        """Map `key` to `item_id`. Return a deletion of the key's previous item, unless another row references it."""
        previous_id = self._item_ids_by_key.pop(key, None)
        self._deleted_keys.pop(key, None)
        if item_id:
            self._item_ids_by_key[key] = item_id
            self._row_counts[item_id] += 1
            if len(self._item_ids_by_key) > _MAX_KEYS:
                self._assign_key(next(iter(self._item_ids_by_key)), None)
        elif item_id is not None:
            self._deleted_keys[key] = None
            if len(self._deleted_keys) > _MAX_DELETED_KEYS:
                self._deleted_keys.popitem(last=False)
        if previous_id is None:
            return []
        self._row_counts[previous_id] -= 1
        if self._row_counts[previous_id]:
            return []
        del self._row_counts[previous_id]
        return [_build_deletion(previous_id)]

    def _extract_id_from_row(self, fields: dict[str, Any]) -> str | None:
        layout = self._get_layout(tuple(fields))
        # A sole `id` column matches by name even if the source's rows store the item id in another column.
        uses_other_column = (
            layout.item_id != self._id_paths if self._id_paths else layout.item_id == (("id",),)
        )
        return None if self._keys_differ and uses_other_column else layout.get_item_id(fields)

    def _extract_id_from_key(self, key: RowKey) -> str:
        """Return the item id in `key`, or an empty string if it has none."""
        value = key if isinstance(key, str) else strip_schema(self._decode_key(key))
        if isinstance(value, dict):
            return self._get_layout(tuple(value)).get_item_id(value) or ""
        item_id = "" if value is None else convert_id(value, "the key")
        return "" if item_id in ITEM_PLACEHOLDERS else item_id

    def _decode_key(self, key: bytes) -> Any:
        if is_framed(key) and (self._registry.is_configured or len(key) != 8):
            return self._registry.decode_message(key)
        text = key.decode(errors="replace")
        if len(text) > _MAX_KEY_CHARACTERS:
            return None
        if "\ufffd" in text or min(key) < ord(" "):
            # Kafka's IntegerSerializer and LongSerializer.
            return int.from_bytes(key, signed=True) if len(key) in (4, 8) else None
        if struct := _STRUCT.fullmatch(text):
            return dict(_STRUCT_FIELD.findall(struct[1]))
        if text.startswith(("{", '"')):
            try:
                return msgspec.json.decode(text)
            except msgspec.DecodeError, RecursionError:
                pass
        return text


def _get_primary_key(row: dict[str, Any]) -> str | None:
    return str(value) if isinstance(value := row.get("id"), str | int) else None


def _build_deletion(item_id: str) -> CatalogEntry:
    return CatalogEntry(item_id, available=False, deleted=True)
