"""The message from a worker to the learner."""

from msgspec import Struct, field

from nextclick_streams.events import CatalogEntry, Click, Session


class VisitorDeletion(Struct, frozen=True):
    """The ids to erase: a visitor's own and linked ids, and the ids of their sessions."""

    visitor_ids: list[str]
    session_ids: list[str]

    def matches_click(self, click: Click) -> bool:
        if click.visitor_id is None:
            return click.session_id in self.visitor_ids or click.session_id in self.session_ids
        return click.visitor_id in self.visitor_ids or click.user_id in self.visitor_ids

    def matches_session(self, session: Session) -> bool:
        if session.visitor_id is None:
            return session.session_id in self.visitor_ids or session.session_id in self.session_ids
        return session.visitor_id in self.visitor_ids or session.user_id in self.visitor_ids


class WorkerReport(Struct, kw_only=True):
    """What a worker did with one batch. The learner applies the fields in the order of their declaration."""

    # Catalogue changes. They are empty if the learner shares the catalogue or reads it from its own source.
    entries: list[CatalogEntry] = []
    # Each has only an item id, a timestamp and the item's attributes.
    item_clicks: list[Click] = []
    # From `Monitor.drain_metrics`. None if the learner shares the monitor.
    metrics: bytes | None = field(default=None, name="tally")
    # From `Experiment.drain_records`.
    experiment: bytes | None = None
    # Closed sessions, and the hit rate of each one's recommendations.
    sessions: list[Session] = []
    hit_rates: list[float | None] = []
    deletions: list[VisitorDeletion] = []
    # The event time that the input has reached, and the learner's only clock. No single visitor can move it.
    watermark: int | None = None
