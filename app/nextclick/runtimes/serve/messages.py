"""What the worker process and the learner process exchange besides the report log."""

from msgspec import Struct, field

from nextclick.settings import Settings
from nextclick.state.checkpoint import Checkpoint
from nextclick.state.report_log import LogPosition
from nextclick_streams.status import RoleStatus

VISITOR_DATA_PATH = "/peer/visitor-data"


class LearnerJob(Struct):
    settings: Settings
    state: str
    # Skip the gradient steps for the entries that the log already has, because they crashed earlier learners.
    skips_recovery_training: bool = False


class LearnerStatus(Struct, kw_only=True):
    # Of the dashboard. None until the learner has loaded its state.
    url: str | None = None
    role: RoleStatus = field(default_factory=lambda: RoleStatus(ready=True))
    # The last applied log entry.
    position: LogPosition = LogPosition(0, 0)
    checkpoint: Checkpoint = Checkpoint()
    checkpoint_seconds: float = 0.0
    # The deletions up to this offset are erased from the learner's files.
    erased_offset: int = 0
    # Why `erased_offset` does not advance.
    needs_checkpoint: bool = False
    erasure_error: str | None = None
    # Why the learner exits. It stops the server if `is_fatal`, or if no learner has started yet.
    error: str | None = None
    is_fatal: bool = False
