"""Plants a concept drift in a click log by permuting item ids among items of similar popularity."""

from fractions import Fraction

import numpy as np
import polars as pl

from nextclick_simulator.task import ShiftKind
from nextclick_streams.errors import UserError

# Ids are permuted within blocks of this many items by popularity, which preserves the popularity distribution.
BLOCK_SIZE = 200
PARTIAL_ITEM_FRACTION = 1 / 3
# The fraction of the test clicks over which a gradual shift completes, and after which a shift is undone.
TRANSITION_FRACTION = 0.5


def plant_shift(clicks: pl.DataFrame, kind: ShiftKind, start: Fraction, seed: int = 0) -> pl.DataFrame:
    """Return `clicks` with a shift in the sessions that start after the fraction `start` of the clicks.

    Those sessions get `test` in the `split` column, and the earlier ones `train`. A session uses one id mapping.
    """
    random, start_row = np.random.default_rng(seed), int(len(clicks) * start)
    first_rows = (
        clicks.with_row_index().select(pl.col("index").min().over("session_id")).to_series().to_numpy()
    )
    progress = (first_rows.astype(np.int64) - start_row) / max(len(clicks) - start_row, 1)
    is_test = progress >= 0
    if is_test.all() or not is_test.any():
        raise UserError(f"--shift-at {start} leaves no session on one side of the shift. Give more clicks.")
    mapping = _draw_item_mapping(clicks["item_id"], PARTIAL_ITEM_FRACTION if kind == "partial" else 1, random)
    is_shifted = is_test
    if kind == "gradual":
        is_shifted = random.random(len(clicks))[first_rows] < progress / TRANSITION_FRACTION
    elif kind == "undone":
        is_shifted = is_test & (progress < TRANSITION_FRACTION)
    return clicks.with_columns(
        item_id=pl.when(pl.Series(is_shifted)).then(pl.col("item_id").replace(mapping)).otherwise("item_id"),
        split=pl.when(pl.Series(is_test)).then(pl.lit("test")).otherwise(pl.lit("train")),
    )


def _draw_item_mapping(item_ids: pl.Series, fraction: float, random: np.random.Generator) -> dict[str, str]:
    """Map `fraction` of each popularity block in one random cycle, so that every selected item changes its id."""
    ranked = item_ids.value_counts().sort("count", "item_id", descending=True)["item_id"].to_numpy()
    mapping: dict[str, str] = {}
    for start in range(0, len(ranked), BLOCK_SIZE):
        block = random.permutation(ranked[start : start + BLOCK_SIZE])
        selected = block[: round(len(block) * fraction)]
        mapping.update(zip(selected, np.roll(selected, 1), strict=True))
    return mapping
