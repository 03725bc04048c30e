"""Conformance checks for models. `check_model(MyModel)` runs all of them on a small synthetic catalogue."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from nextclick_online_model.arrays import StateDict
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.models.base import Model
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.plugins.loading import load_plugin, register_plugin
from nextclick_online_model.registry import create_model
from nextclick_online_model.settings import ModelSettings

ITEM_COUNT = 100
QUERY_SESSIONS = [[3], [7, 8, 9], [50, 51, 50, 52], list(range(20, 70))]


class ModelUnderTest:
    """A model under test, trained on sessions of consecutive item indices."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.metadata = _create_metadata(ITEM_COUNT)

    def build_model(self) -> Model:
        model = create_model(self.settings, seed=0)
        model.add_items(np.arange(ITEM_COUNT), self.metadata)
        return model

    @cached_property
    def trained_model(self) -> Model:
        return _train_model(self.build_model(), self.metadata, 600)

    def rank_sessions(
        self, model: Model, sessions: list[list[int]] = QUERY_SESSIONS, position: int | None = None
    ) -> RankedItems:
        """Rank items after each session's last click, or at `position` if it is given."""
        flat, items = Sessions.from_lists(sessions), self.metadata.item_count
        positions = flat.offsets[1:] - 1 if position is None else np.array([position])
        queries = Queries(flat, np.empty((len(flat.items), 0), np.int32), positions, unlearned_ids=["new"])
        return model.rank_items(queries, self.metadata, 10, np.ones(items, np.bool_))


def check_untrained_model_ranks(subject: ModelUnderTest) -> None:
    """An untrained model must handle requests, which arrive before any session has closed."""
    subject.rank_sessions(subject.build_model())


def check_unknown_item_is_handled(subject: ModelUnderTest) -> None:
    """A model must handle a session that contains an item it has never learned."""
    _assert_true(
        (subject.rank_sessions(subject.trained_model, [[ITEM_COUNT], [3, ITEM_COUNT]]).items >= 0).all()
    )


def check_scoring_preserves_state(subject: ModelUnderTest) -> None:
    """Scoring must not modify the model. Note that looking up a missing key in a defaultdict inserts it."""
    model = _train_model(subject.build_model(), subject.metadata, 100)
    before = _copy_state_dict(model.get_state_dict())
    subject.rank_sessions(model, [*QUERY_SESSIONS, [ITEM_COUNT]])
    _assert_true(all(np.array_equal(array, before[name]) for name, array in model.get_state_dict().items()))


def check_batch_invariance(subject: ModelUnderTest) -> None:
    """A session's scores must be the same alone, in a batch and on repeated requests."""
    batched = subject.rank_sessions(subject.trained_model)
    for row, session in enumerate(QUERY_SESSIONS):
        _assert_true(
            np.allclose(
                subject.rank_sessions(subject.trained_model, [session]).scores, batched.scores[row], atol=1e-4
            )
        )


def check_causality(subject: ModelUnderTest) -> None:
    """The scores at a click must not depend on later clicks. An encoder must be causal."""
    early = subject.rank_sessions(subject.trained_model, [[7, 8, 9, 80, 7, 33]], position=2)
    _assert_true(_is_same_ranking(early, subject.rank_sessions(subject.trained_model, [[7, 8, 9]])))


def check_state_round_trip(subject: ModelUnderTest) -> None:
    """A restored model must return the scores of the saved model, and must be able to learn new items."""
    restored = create_model(subject.settings, seed=0)
    restored.load_state_dict(_copy_state_dict(subject.trained_model.get_state_dict()), subject.metadata)
    _assert_true(
        _is_same_ranking(subject.rank_sessions(restored), subject.rank_sessions(subject.trained_model))
    )
    _train_model(restored, _create_metadata(ITEM_COUNT + 20), 100)


def check_seed_determinism(subject: ModelUnderTest) -> None:
    """The same seed and sessions must give the same scores. Derive all random numbers from `seed`."""
    _assert_true(
        _is_same_ranking(
            subject.rank_sessions(_train_model(subject.build_model(), subject.metadata, 600)),
            subject.rank_sessions(subject.trained_model),
        )
    )


CHECKS: list[Callable[[ModelUnderTest], None]] = [
    check_untrained_model_ranks,
    check_unknown_item_is_handled,
    check_scoring_preserves_state,
    check_batch_invariance,
    check_causality,
    check_state_round_trip,
    check_seed_determinism,
]


def check_model(model: type | str, **options: Any) -> None:
    """Run all checks on `model` with its settings `options`, and raise `AssertionError` at the first failure."""
    name = load_plugin(model) if isinstance(model, str) else register_plugin(model)
    subject = ModelUnderTest(ModelSettings(name=name, device="cpu", options=options))
    for check in CHECKS:
        try:
            check(subject)
        except PluginError as error:
            raise AssertionError(f"{name} is refused: {error}") from error
        except Exception as error:
            raise AssertionError(f"{name} fails {check.__name__}: {check.__doc__}") from error


def _create_metadata(items: int) -> ItemMetadata:
    ids = [f"item-{number}" for number in range(items)]
    return ItemMetadata(
        np.empty((items, 0), np.int32), item_ids=ids, item_indices=dict(zip(ids, range(items), strict=True))
    )


def _train_model(model: Model, metadata: ItemMetadata, sessions: int) -> Model:
    starts = np.random.default_rng(0).integers(metadata.item_count, size=(sessions // 100, 100, 1))
    for batch in (starts + np.arange(5)) % metadata.item_count:
        model.learn_sessions(Sessions.from_lists(batch.tolist()), metadata)
    model.flush_updates(metadata)
    return model


def _copy_state_dict(state: StateDict) -> StateDict:
    return {name: array.copy() for name, array in state.items()}


def _is_same_ranking(one: RankedItems, other: RankedItems) -> bool:
    return np.array_equal(one.items[:, 0], other.items[:, 0]) and np.allclose(
        one.scores, other.scores, atol=1e-4
    )


def _assert_true(condition: bool | np.bool_) -> None:
    if not condition:
        raise AssertionError
