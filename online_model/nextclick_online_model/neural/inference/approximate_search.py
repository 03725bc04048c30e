"""Approximate search for large catalogues: faiss retrieves candidates, which are rescored with current vectors."""

import faiss
import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.neural.inference.exact_search import search_exact

_PROBED_LISTS = 24
_TRAINING_PER_LIST = 40
_OVERSAMPLING = 2


class ApproximateIndex:
    """An IVF index over a snapshot of the item vectors. Items added later are scored exactly."""

    def __init__(self, vectors: Array) -> None:
        faiss.omp_set_num_threads(1)
        self.size, dimensions = vectors.shape
        lists = int(2 * self.size**0.5)
        self._index = faiss.IndexIVFScalarQuantizer(
            faiss.IndexFlatIP(dimensions),
            dimensions,
            lists,
            faiss.ScalarQuantizer.QT_8bit,
            faiss.METRIC_INNER_PRODUCT,
        )
        self._index.cp.niter, self._index.cp.min_points_per_centroid = 5, 1
        self._index.train(vectors[:: max(self.size // (lists * _TRAINING_PER_LIST), 1)])
        self._index.add(vectors)

    def search_items(
        self, sessions: Array, vectors: Array, allowed_mask: Array, k: int
    ) -> tuple[Array, Array]:
        """Return items and scores like `search_exact`, with more than `k` columns."""
        bits = np.packbits(allowed_mask[: self.size], bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
        options = faiss.SearchParametersIVF()
        options.sel, options.nprobe = selector, _PROBED_LISTS
        items = self._index.search(sessions, k * _OVERSAMPLING, params=options)[1].astype(np.int32)
        scores = (vectors[items] @ sessions[:, :, None])[:, :, 0]
        # A selective filter can exclude every item in the probed lists.
        if len(short := np.flatnonzero(items[:, k - 1] < 0)):
            items[short], scores[short] = search_exact(
                sessions[short], vectors[: self.size], allowed_mask, k * _OVERSAMPLING
            )
        new, new_scores = search_exact(sessions, vectors[self.size :], allowed_mask[self.size :], k)
        return np.hstack([items, np.where(new < 0, new, new + self.size)]), np.hstack([scores, new_scores])
