import numpy as np
import pytest


@pytest.fixture(scope="session")
def mine_sessions():
    """Return a function that adds `sessions`, given as sequences of `category` values, to a miner."""

    def add_sessions(miner, sessions, ends=None):
        offsets = np.cumsum([0, *map(len, sessions)])
        values = [value for session in sessions for value in session]
        return miner.add_sessions(
            [0] * len(sessions) if ends is None else ends, offsets, {"category": values}
        )

    return add_sessions
