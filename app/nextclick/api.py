"""The Python API."""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import msgspec

from nextclick.runtimes.blas import limit_blas_threads
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import Settings, convert_validated, load_settings, suggest_name
from nextclick.settings.rules import Rules
from nextclick.state.directory import StateDirectory
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.graphlets.shapes import Pattern
from nextclick_online_model.settings import Goal, Kind
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click, Recommendation, RecommendedItem
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import convert_id, normalize_attribute_name

Id = str | int
Row = Mapping[str, Any]


class DataFrameLike(Protocol):
    """A polars or pandas data frame."""

    @property
    def columns(self) -> Any: ...


Ids = Id | Iterable[Id]
Items = CatalogEntry | Row | Iterable[CatalogEntry | Row] | DataFrameLike


class Recommended(list[RecommendedItem]):
    """A response's items, best first. A click on one can pass `id` as its `recommendation_id`."""

    id: str | None
    model: str
    variant: str | None


class Recommender:
    """The embedded runtime: returns a recommendation for each observed click, and learns from closed sessions.

    Keyword arguments are settings that override the TOML file `config`: `Recommender(model="fapat", k=10)`.
    Thread-safe. Invalid input raises `UserError` and changes no state.
    """

    def __init__(self, config: str | Path | None = None, **settings: Any) -> None:
        self._set_runtime(EmbeddedRuntime(load_settings(_to_path(config), **settings)))

    @classmethod
    def load(cls, path: str | Path, config: str | Path | None = None, **settings: Any) -> Self:
        """Load the state directory at `path` without modifying it. `config` and `settings` override its settings."""
        recommender = cls.__new__(cls)
        with StateDirectory(path) as state_directory:
            recommender._set_runtime(
                state_directory.load_runtime(state_directory.resolve_settings(_to_path(config), **settings))
            )
        return recommender

    def save(self, path: str | Path) -> None:
        """Write a state directory at `path`, replacing any state there. `nextclick serve --state` can open it."""
        with self._runtime.lock, StateDirectory(path) as state_directory:
            state_directory.overwrite_runtime(self._runtime)

    @property
    def settings(self) -> Settings:
        return self._runtime.settings

    def observe(self, clicks: Click | Row | Iterable[Click | Row] | DataFrameLike) -> list[Recommendation]:
        """Record `clicks` and return a recommendation for each.

        A data frame is sorted by time; other input is not.
        """
        if hasattr(clicks, "columns"):
            from nextclick_simulator.datasets import read_clicks_from_frame

            valid = read_clicks_from_frame(clicks, self.settings.input)
        else:
            now = int(time.time() * 1000)
            valid = self._map_rows(clicks, "click", lambda mapper, row: mapper.map_clicks(row, now))
        with self._runtime.lock, limit_blas_threads():
            return [
                recommendation
                for batch in self._runtime.process_stream([valid], close=False)
                for recommendation in batch
            ]

    def close_sessions(self) -> None:
        """Close and learn all open sessions now, without waiting for `session_gap` to elapse in event time."""
        with limit_blas_threads():
            self._runtime.close_sessions()

    def upsert_items(self, items: Items, *, partial: bool = False) -> None:
        """Add, update or delete catalogue entries. With `partial`, attributes that an entry omits are kept."""
        entries, worker = self._to_entries(items, partial), self._runtime.worker
        with worker.lock:
            worker.catalog.validate_entries(entries)
            worker.update_catalog(entries)

    def replace_items(self, items: Items, *, force: bool = False) -> None:
        """Replace the catalogue with `items`; omitted items are deleted. Deleting most of them requires `force`."""
        feed = self._to_entries(items)
        with self._runtime.lock:
            self._runtime.worker.catalog.replace_entries(feed, force)

    def item(self, item_id: Id) -> CatalogEntry | None:
        with self._runtime.lock:
            return self._runtime.worker.catalog.get_entry(convert_id(item_id, "item_id"))

    def recommend(
        self,
        items: Ids = (),
        k: int | None = None,
        *,
        visitor_id: Id | None = None,
        rules: Rules | Row | None = None,
        kind: Kind | None = None,
        goal: Goal | None = None,
        candidates: Ids | None = None,
        fields: Iterable[str] | None = None,
        offset: int | None = None,
        placement: str | None = None,
        boost: Row | None = None,
        pin: Mapping[Id, int] | None = None,
    ) -> Recommended:
        """Return recommendations for the session `items` (oldest first) or for `visitor_id`. Records nothing."""
        request: dict[str, Any] = {"items": _to_ids(items, "an item")}
        if visitor_id is not None:
            request["visitor_id"] = convert_id(visitor_id, "visitor_id")
        if candidates is not None:
            request["candidates"] = _to_ids(candidates, "a candidate")
        if pin is not None:
            request["pin"] = _to_builtins(
                {convert_id(item, "a pinned item"): position for item, position in pin.items()}
            )
        if fields is not None:
            request["fields"] = [fields] if isinstance(fields, str) else _to_builtins(fields)
        options = {"k": k, "rules": rules, "kind": kind, "goal": goal, "placement": placement, "boost": boost}
        options["offset"] = offset
        request |= {name: _to_builtins(value) for name, value in options.items() if value is not None}
        (response,) = self._runtime.recommend_batch(
            [convert_validated(request, RecommendationRequest, "recommend")]
        )
        recommended = Recommended(response.items)
        recommended.id, recommended.model, recommended.variant = response.id, response.model, response.variant
        return recommended

    def results(self) -> dict[str, Any]:
        """Return click-through, conversion and revenue by variant and placement."""
        with self._runtime.lock:
            return self._runtime.learner.results.build_report()

    def patterns(self, attribute: str, *, compact_only: bool = True) -> list[Pattern]:
        """Return the patterns of `attribute` in the window, by descending support."""
        with self._runtime.lock:
            known = {*self._runtime.learner.mining.miner.attributes, *self._runtime.worker.catalog.attributes}
            name = attribute if attribute in known else normalize_attribute_name(attribute)
            if known and name not in known:
                raise UserError(f"{attribute!r} is not a mined attribute; {suggest_name(attribute, known)}")
            return list(self._runtime.learner.mining.miner.iter_patterns(name, compact_only))

    def alerts(self) -> list[Alert]:
        """Return the drift alerts, oldest first."""
        with self._runtime.lock:
            return list(self._runtime.learner.mining.drift.alerts)

    def forget(self, visitor_id: Id) -> None:
        """Delete `visitor_id` from memory. A previously saved state directory keeps it until it is overwritten."""
        self._runtime.delete_visitor(convert_id(visitor_id, "visitor_id"))

    def _set_runtime(self, runtime: EmbeddedRuntime) -> None:
        self._runtime = runtime
        self._mapper, self._native_mapper = EventMapper(runtime.settings.input), EventMapper(InputSettings())

    def _to_entries(self, items: Items, partial: bool = False) -> list[CatalogEntry]:
        if not hasattr(items, "columns"):
            return self._map_rows(items, "item", lambda mapper, row: mapper.map_entries(row, partial=partial))
        from nextclick_streams.readers import read_entries_from_frame

        entries = read_entries_from_frame(items, self.settings.input)
        return [msgspec.structs.replace(entry, partial=True) for entry in entries] if partial else entries

    def _map_rows[T](self, data: Any, kind: str, convert: Callable[[EventMapper, Any], list[T]]) -> list[T]:
        if isinstance(data, str | bytes | Path):
            raise UserError(
                f"Expected {kind}s as dicts or a data frame; read a file with polars.read_csv first."
            )
        rows = data if isinstance(data, Iterable) and not isinstance(data, Mapping) else [data]
        mapped: list[T] = []
        for row_number, row in enumerate(rows, 1):
            try:
                if isinstance(row, Click | CatalogEntry):
                    # Struct constructors do not validate, and structs use the native schema regardless of
                    # `settings.input`.
                    fields = {
                        name: value
                        for name, value in msgspec.structs.asdict(row).items()
                        if value is not None
                    }
                    mapped += convert(self._native_mapper, fields)
                else:
                    mapped += convert(self._mapper, dict(row) if isinstance(row, Mapping) else row)
            except Rejected as error:
                raise UserError(f"{kind} {row_number}: {error}. Nothing was recorded.") from None
        return mapped


def _to_ids(value: Ids, description: str) -> list[str]:
    values = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    return [convert_id(element, description) for element in values]


def _to_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _to_builtins(value: Any) -> Any:
    """Convert `value` to built-in types, including numpy and data frame types."""
    return msgspec.to_builtins(
        value, enc_hook=lambda other: other.tolist() if hasattr(other, "tolist") else list(other)
    )
