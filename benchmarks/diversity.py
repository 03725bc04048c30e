"""Measures the trade-off of the `diversity` rule on online-retail's home and cart pages.

The model learns day by day. Before each day, it gets a request for each of that day's orders: the home page with
only the id of a returning visitor, and the cart page with the order's first two lines.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import polars as pl

from benchmarks.common import DATA, print_table
from nextclick import Recommender

K = 20
CART_LINES = 2
# Two titles are near-identical if they share at least this fraction of the words in either.
MIN_SHARED_WORDS = 0.5
# The validation orders are this last fraction of the training orders.
VALIDATION_FRACTION = 0.1


def load_orders(split: str) -> tuple[pl.DataFrame, pl.Series]:
    """Return the order lines up to the end of `split`, and the session ids of `split`."""
    lines = pl.read_parquet(DATA / "online-retail" / "clicks.parquet")
    if split == "test":
        return lines, lines.filter(split="test")["session_id"].unique()
    lines = lines.filter(split="train")
    session_ids = lines["session_id"].unique(maintain_order=True)
    return lines, session_ids.tail(round(VALIDATION_FRACTION * len(session_ids)))


def iter_requests(
    recommender: Recommender, lines: pl.DataFrame, session_ids: pl.Series
) -> Iterator[tuple[str, dict[str, Any], set[str]]]:
    """Yield (page, request options, the items bought), and teach `recommender` each day after its requests."""
    known_visitors: set[str] = set()
    for _, day in lines.group_by(pl.col("timestamp").dt.date(), maintain_order=True):
        orders = day.filter(pl.col("session_id").is_in(session_ids.implode()))
        for (_, visitor_id), order in orders.group_by("session_id", "visitor_id", maintain_order=True):
            item_ids = order["item_id"].unique(maintain_order=True).to_list()
            if visitor_id in known_visitors:
                yield "home", {"visitor_id": visitor_id}, set(item_ids)
            if len(item_ids) > CART_LINES:
                options = {"visitor_id": visitor_id, "items": item_ids[:CART_LINES], "kind": "together"}
                yield "cart", options, set(item_ids[CART_LINES:])
        recommender.observe(day.drop("split"))
        recommender.close_sessions()
        known_visitors.update(day["visitor_id"])


def count_similar_pairs(titles: Sequence[list[str]]) -> tuple[int, int]:
    """Return the number of near-identical pairs, and of pairs that start with the same two words."""
    pairs = list(combinations(titles, 2))
    near_identical = sum(len({*a} & {*b}) >= MIN_SHARED_WORDS * len({*a, *b}) for a, b in pairs)
    return near_identical, sum(a[:2] == b[:2] for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--values", type=float, nargs="+", default=[0.1, 0.25, 0.3, 0.5])
    arguments = parser.parse_args()
    items = pl.read_parquet(DATA / "online-retail" / "items.parquet")
    words = {
        item_id: re.findall(r"\w+", title.lower()) for item_id, title in items["item_id", "title"].rows()
    }
    recommender = Recommender()
    recommender.replace_items(items)
    measurements: defaultdict[tuple[str, float], list[tuple[float, ...]]] = defaultdict(list)
    for page, options, bought in iter_requests(recommender, *load_orders(arguments.split)):
        for value in (0, *arguments.values):
            item_ids = [
                item.item_id for item in recommender.recommend(k=K, rules={"diversity": value}, **options)
            ]
            recall = 100 * len(bought.intersection(item_ids)) / len(bought)
            measurements[page, value].append(
                (recall, *count_similar_pairs([words[item] for item in item_ids]))
            )
    means = {key: list(map(fmean, zip(*rows, strict=True))) for key, rows in sorted(measurements.items())}
    print_table(
        [
            "Page",
            "Lists",
            "`diversity`",
            f"Recall@{K}",
            "Near-identical pairs",
            "Pairs with the same first two words",
        ],
        (
            [page, len(measurements[page, value]), value]
            + [f"{mean:.2f} ({mean / base - 1:+.0%})" for mean, base in zip(row, means[page, 0], strict=True)]
            for (page, value), row in means.items()
        ),
    )


if __name__ == "__main__":
    main()
