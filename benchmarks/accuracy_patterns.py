"""Measures whether patterns predict a session's next new attribute value better than value pairs do.

The last 10% of the training sessions is predicted from the rest. Each additional signal's weight is tuned on
the same 10%, so its gain is an upper bound.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.common import DATA, print_table
from nextclick_miner.graphlets.index import PatternIndex
from nextclick_miner.miner import Miner
from nextclick_online_model.arrays import compute_offsets

K = 5
WEIGHTS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
DECAY = 0.6


def read_value_sessions(dataset: str, attribute: str) -> list[list[str]]:
    items = pl.read_parquet(DATA / dataset / "items.parquet").select(
        "item_id", value=pl.col(attribute).cast(str)
    )
    clicks = pl.read_parquet(DATA / dataset / "clicks.parquet").filter(split="train")
    clicks = clicks.join(items, "item_id", maintain_order="left").drop_nulls("value")
    return clicks.group_by("session_id", maintain_order=True).agg("value")["value"].to_list()


def iter_new_values(session: list[str]) -> Iterator[tuple[int, list[str], str]]:
    """Yield (index, distinct earlier values with the latest first, value) for each value that is new to `session`."""
    for position in range(1, len(session)):
        if session[position] not in session[:position]:
            yield position, list(dict.fromkeys(reversed(session[:position]))), session[position]


def normalize_counts(counts: Counter[str], weight: float = 1.0) -> Counter[str]:
    total = counts.total() + 3
    return Counter({value: weight * count / total for value, count in counts.most_common(50)})


def measure_row(dataset: str, attribute: str) -> list[str]:
    sessions = read_value_sessions(dataset, attribute)
    train_sessions, test_sessions = sessions[: len(sessions) * 9 // 10], sessions[len(sessions) * 9 // 10 :]
    following: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for _, seen_values, value in (turn for session in train_sessions for turn in iter_new_values(session)):
        for distance, other in enumerate(seen_values[:5]):
            following[(other,)][value] += DECAY**distance
        if len(seen_values) > 1:
            following[tuple(seen_values[:2])][value] += 1
    miner = Miner(None, 2)
    offsets = compute_offsets(np.array([len(session) for session in train_sessions]))
    miner.add_sessions(
        [1] * len(train_sessions),
        offsets,
        {attribute: [value for session in train_sessions for value in session]},
    )
    table = miner.get_compact_patterns(attribute)
    index, index_by_label = (
        PatternIndex(table.nodes, table.supports),
        {name: n for n, name in enumerate(table.labels)},
    )

    hits, count = np.zeros((2, len(WEIGHTS))), 0
    for session in test_sessions:
        nearest = index.find_nearest([index_by_label.get(value, -1) for value in session], [0, len(session)])
        for position, seen_values, value in iter_new_values(session):
            pairs, patterns = Counter[str](), Counter[str]()
            for distance, other in enumerate(seen_values[:5]):
                pairs.update(normalize_counts(following[(other,)], DECAY**distance))
            for rank, pattern in enumerate(nearest[position - 1][nearest[position - 1] >= 0], 1):
                values = (table.labels[node] for node in table.nodes[pattern] if node >= 0)
                patterns.update(
                    {other: table.supports[pattern] / rank for other in values if other not in seen_values}
                )
            triples = following[tuple(seen_values[:2])] if len(seen_values) > 1 else Counter[str]()
            for signal, added in enumerate((normalize_counts(patterns), normalize_counts(triples))):
                options = sorted((pairs.keys() | added.keys()) - set(seen_values))
                scores = np.array([[pairs[option], added[option]] for option in options]).reshape(-1, 2)
                for column, weight in enumerate(WEIGHTS):
                    best = np.argsort(-(scores @ [1, weight]), kind="stable")[:K]
                    hits[signal, column] += value in (options[position] for position in best)
            count += 1
    new_value_fraction = count / sum(len(session) - 1 for session in test_sessions)
    rates = (hits[0, 0], *hits.max(axis=1))
    return [
        f"{dataset}, {attribute}",
        f"{new_value_fraction:.0%}",
        *(f"{100 * rate / count:.1f}" for rate in rates),
    ]


if __name__ == "__main__":
    header = ("Data", "Clicks on a value that the session lacks", "Pairs", "With patterns", "With triples")
    print_table(header, map(measure_row, ("diginetica", "tmall", "tmall"), ("category", "category", "brand")))
