import numpy  # noqa: F401  # It loads the library.
from threadpoolctl import ThreadpoolController

from nextclick.runtimes.blas import _get_controller, limit_blas_threads


def test_thread_limit_is_restored_after_overlapping_calls():
    _get_controller.cache_clear()
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    with blas.limit(limits=2):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}
