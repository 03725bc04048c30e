"""Per-period counts of one attribute's patterns, steps, bought pairs or values.

They are sent as columns with sparse (CSR) counts, which the browser searches and compares.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from nextclick.http.dashboard.view import DashboardView, get_display_names
from nextclick_miner.graphlets.shapes import BIT, MAX_NODES, PAIRS, PatternTable

MAX_ROWS = 150_000

TableType = Literal["patterns", "steps", "together", "values"]


def build_count_table(
    view: DashboardView, attribute: str, table_type: TableType = "patterns"
) -> dict[str, Any]:
    with view.lock:
        drift = view.learner.mining.drift
        if table_type == "patterns":
            edges, sessions, table, counts = drift.get_pattern_history(
                attribute, view.learner.mining.miner.get_frequent_patterns(attribute)
            )
            totals = sessions
        else:
            edges, sessions, totals, keys, counts = (
                drift.get_value_history(attribute)
                if table_type == "values"
                else drift.get_step_history(attribute, "step" if table_type == "steps" else table_type)
            )
            table = _build_pattern_table(keys)
    selected_rows: slice | np.ndarray = slice(None)
    if len(counts) > MAX_ROWS:
        selected_rows = np.sort(
            np.argsort(-np.maximum(counts.sum(1), table.supports), kind="stable")[:MAX_ROWS]
        )
        counts = counts[selected_rows]
    cells = np.flatnonzero(counts)
    width = max(counts.shape[1], 1)
    return {
        "attribute": attribute,
        "list": table_type,
        "total": len(table.masks),
        "bounds": edges.tolist(),
        "sessions": sessions.tolist(),
        "totals": totals.tolist(),
        "labels": table.labels,
        "names": get_display_names(view, ((attribute, label) for label in table.labels)),
        "pairs": PAIRS,
        "nodes": table.nodes[selected_rows].ravel().tolist(),
        "masks": table.masks[selected_rows].tolist(),
        "supports": table.supports[selected_rows].tolist(),
        "compact": table.compact[selected_rows].astype(np.int8).tolist(),
        "starts": np.searchsorted(cells, np.arange(len(counts) + 1) * width).tolist(),
        "periods": (cells % width).tolist(),
        "counts": counts.ravel()[cells].tolist(),
    }


def _build_pattern_table(keys: Sequence[str | tuple[str, str]]) -> PatternTable:
    """Encode each value in `keys` as one node and each step as one edge, so the page needs one table format."""
    values = [[key] if isinstance(key, str) else list(dict.fromkeys(key)) for key in keys]
    labels = sorted({value for row_values in values for value in row_values})
    label_indices = {label: index for index, label in enumerate(labels)}
    nodes = np.full((len(keys), MAX_NODES), -1, np.int32)
    for row, row_values in enumerate(values):
        nodes[row, : len(row_values)] = [label_indices[value] for value in row_values]
    masks = np.where(nodes[:, 1] < 0, BIT[0, 0], BIT[0, 1])
    return PatternTable(labels, nodes, masks, np.zeros(len(keys), np.int32), np.zeros(len(keys), bool))
