"""Migration from format 1, which stored the window's sessions without counts."""

from collections.abc import Iterator

from msgspec import Struct

from nextclick_miner.storage.blocks import AttributeColumn, SessionBlock
from nextclick_miner.storage.serialization import decode_state
from nextclick_miner.storage.staging import StagedStore


class _Format1Header(Struct):
    horizon: int


def drain_format_1_blocks(blobs: StagedStore) -> Iterator[SessionBlock]:
    """Yield the sessions to recount, and stage the deletion of their format 1 blobs."""
    if (header := blobs.get("header")) is None:
        return
    horizon = decode_state(header, _Format1Header).horizon
    del blobs["header"]
    for name, data in sorted(blobs.read_prefix("block/").items()):
        del blobs[name]
        block = decode_state(data, SessionBlock)
        block.columns = {
            name: AttributeColumn(labels, codes[:, None]) for name, (labels, codes) in block.columns.items()
        }
        yield block.select_since(horizon + 1)
