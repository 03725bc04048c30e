"""Worker-to-learner messages, and the schema version of all internal messages."""

from collections.abc import Iterator
from hashlib import blake2b

import msgspec
from msgspec import Struct, field

from nextclick.roles.report import WorkerReport
from nextclick_streams.events import Session
from nextclick_streams.formats import decode_versioned
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.chunks import split_into_chunks

SCHEMA = 3
SESSIONS_PER_MESSAGE = 256


class VersionedMessage(Struct, kw_only=True):
    schema: int = SCHEMA


class ReportMessage(WorkerReport, kw_only=True):
    """A report in the sessions topic, which has no visitor id: sessions carry pseudonyms, and `deletions` is empty."""

    schema: int = SCHEMA
    deleted_session_ids: list[str] = field(default_factory=list, name="forget")
    # Offsets in the forget topic, which has the visitor ids.
    deletion_offsets: list[int] = field(default_factory=list, name="forget_requests")
    # The shards that have reached `watermark` and applied `deletion_offsets`.
    shard_indices: list[int] = field(default_factory=list)
    is_idle: bool = False
    worker: str = ""
    lag: int = 0

    def to_outputs(self, topic: str) -> Iterator[OutputMessage]:
        """Yield the messages of this report. Its sessions come first, in groups of at most SESSIONS_PER_MESSAGE."""
        sessions, hit_rates = list(map(_pseudonymize_session, self.sessions)), self.hit_rates
        last_start = max(len(sessions) - 1, 0) // SESSIONS_PER_MESSAGE * SESSIONS_PER_MESSAGE
        for start in range(0, last_start + 1, SESSIONS_PER_MESSAGE):
            part = slice(start, start + SESSIONS_PER_MESSAGE)
            message = msgspec.structs.replace(
                self if start == last_start else ReportMessage(),
                sessions=sessions[part],
                hit_rates=hit_rates[part],
            )
            yield from split_into_chunks(topic, msgspec.json.encode(message))


def decode_message[Kind: Struct](data: bytes, kind: type[Kind]) -> Kind:
    return decode_versioned(data, kind, SCHEMA, "A message in Kafka")


def compute_pseudonym(visitor_id: str) -> str:
    return blake2b(visitor_id.encode(), digest_size=8).hexdigest()


def _pseudonymize_session(session: Session) -> Session:
    visitor_id, user_id = (name and compute_pseudonym(name) for name in (session.visitor_id, session.user_id))
    return msgspec.structs.replace(session, visitor_id=visitor_id, user_id=user_id)
