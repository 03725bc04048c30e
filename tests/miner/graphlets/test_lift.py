import numpy as np
import pytest

from nextclick_miner.graphlets.lift import filter_near_duplicates
from nextclick_miner.miner import Miner


def test_lift_equals_support_over_independent_expectation(mine_sessions):
    miner = Miner(10)
    mine_sessions(miner, ["aabca"] * 50 + ["abca"] * 20 + ["ab"] * 30 + ["bc"] * 50, [0] * 50 + [10] * 100)
    [lift] = miner.compute_lifts("category", miner.get_frequent_patterns("category"))
    assert lift == pytest.approx(20 / (100 * 0.5 * 0.7 * 0.2 + 1))


def test_injected_route_ranks_first_without_near_duplicates(mine_sessions):
    rng, miner = np.random.default_rng(0), Miner(None)
    random_sessions = [
        rng.choice(list("abcdef"), 7, p=[0.5, 0.2, 0.1, 0.1, 0.05, 0.05]).tolist() for _ in range(3_000)
    ]
    mine_sessions(miner, random_sessions + ["xyzx"] * 40 + ["axyzx", "xxyzx"] * 10)
    table = miner.get_frequent_patterns("category")
    rows = filter_near_duplicates(table, (-miner.compute_lifts("category", table)).argsort().tolist())
    first, *others = map(table.get_edges, rows)
    assert first == [("x", "y"), ("x", "z"), ("y", "z")]
    assert others and not any(
        len({*"xyz"} & {value for edge in edges for value in edge}) > 1 for edges in others
    )
