"""Times RecBole's SR-GNN. It runs in the peer's environment, so it imports nothing of nextclick.

Usage: recbole_srgnn.py replay|train|recommend SAMPLE.json. Prints one figure per round, as JSON.

Only the model's work is timed: sessions arrive as ready tensors, with no file, data loader or output.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender.srgnn import SRGNN

BATCH_SIZE = 256
MAX_SESSION_LENGTH = 20
K = 20
CONFIG = {
    "embedding_size": 100,
    "step": 1,
    "loss_type": "CE",
    "device": torch.device("cpu"),
    "MAX_ITEM_LIST_LENGTH": MAX_SESSION_LENGTH,
    "USER_ID_FIELD": "session_id",
    "ITEM_ID_FIELD": "item_id",
    "ITEM_LIST_LENGTH_FIELD": "item_length",
    "LIST_SUFFIX": "_list",
    "NEG_PREFIX": "neg_",
}

Sessions = list[list[int]]


def build_interaction(sessions: Sessions, targets: list[int] | None = None) -> Interaction:
    """Pad `sessions` only to the longest in the batch, which is cheaper than RecBole's own loader."""
    truncated = [torch.tensor(session[-MAX_SESSION_LENGTH:]) for session in sessions]
    fields = {
        "item_id_list": torch.nn.utils.rnn.pad_sequence(truncated, batch_first=True),
        "item_length": torch.tensor([len(session) for session in truncated]),
    }
    return Interaction(fields if targets is None else {**fields, "item_id": torch.tensor(targets)})


def build_training_batch(prefixes: Sessions) -> Interaction:
    return build_interaction([prefix[:-1] for prefix in prefixes], [prefix[-1] for prefix in prefixes])


def split_batches(prefixes: Sessions) -> list[Sessions]:
    return [prefixes[start : start + BATCH_SIZE] for start in range(0, len(prefixes), BATCH_SIZE)]


class SrgnnBenchmark:
    def __init__(self, items: int) -> None:
        self.model = SRGNN(CONFIG, SimpleNamespace(num=lambda field: items + 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.001, fused=True)

    def predict_batch(self, batch: Interaction) -> list[list[int]]:
        with torch.inference_mode():
            return self.model.full_sort_predict(batch).topk(K).indices.tolist()

    def train_batch(self, batch: Interaction) -> None:
        self.optimizer.zero_grad()
        self.model.calculate_loss(batch).backward()
        self.optimizer.step()

    def measure_replay(self, prefixes: Sessions) -> float:
        """Return clicks per second on two threads.

        Each click is predicted, and trained on if it has a predecessor.
        """
        torch.set_num_threads(2)
        query_batches = list(map(build_interaction, split_batches(prefixes)))
        training_batches = list(
            map(build_training_batch, split_batches([prefix for prefix in prefixes if len(prefix) > 1]))
        )
        started = time.perf_counter()
        for batch in query_batches:
            self.predict_batch(batch)
        for batch in training_batches:
            self.train_batch(batch)
        return len(prefixes) / (time.perf_counter() - started)

    def measure_train(self, prefixes: Sessions) -> float:
        """Return training targets per second on one thread."""
        torch.set_num_threads(1)
        targets = [prefix for prefix in prefixes if len(prefix) > 1]
        training_batches = list(map(build_training_batch, split_batches(targets)))
        started = time.perf_counter()
        for batch in training_batches:
            self.train_batch(batch)
        return len(targets) / (time.perf_counter() - started)

    def measure_recommend(self, prefixes: Sessions) -> float:
        """Return the p90 latency of one call in milliseconds, on the faster of one and two threads."""
        query_batches = [build_interaction([prefix]) for prefix in prefixes]
        p90s = []
        for threads in (1, 2):
            torch.set_num_threads(threads)
            seconds = []
            for query_batch in query_batches:
                started = time.perf_counter()
                self.predict_batch(query_batch)
                seconds.append(time.perf_counter() - started)
            p90s.append(1000 * float(np.quantile(seconds, 0.9)))
        return min(p90s)


def main() -> None:
    task, path = sys.argv[1:]
    sample = json.loads(Path(path).read_text())
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    measure = getattr(SrgnnBenchmark(sample["items"]), f"measure_{task}")
    measure(sample["rounds"][0][:BATCH_SIZE])  # warm-up
    print(json.dumps([measure(prefixes) for prefixes in sample["rounds"]]))


if __name__ == "__main__":
    main()
