"""Batches pending requests, without waiting for a batch to fill."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from nextclick_streams.errors import UserError

# Larger batches barely reduce the cost per request.
_TARGET_BATCH_SIZE = 64


class Batcher[Request, Result]:
    """Calls `handle` on the event loop, once all pending requests have been read."""

    _can_retry = True

    def __init__(self, handle: Callable[[list[Request]], list[Result]]) -> None:
        self._handle = handle
        self._pending: list[tuple[Request, asyncio.Future[Result]]] = []

    def submit_request(self, request: Request) -> asyncio.Future[Result]:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._collect_requests, 0)
        future: asyncio.Future[Result] = asyncio.Future()
        self._pending.append((request, future))
        return future

    def _collect_requests(self, previous_count: int) -> None:
        """Defer the batch by one loop iteration while it has grown beyond `previous_count`.

        Requests already received can be one iteration behind.
        """
        if previous_count < len(self._pending) < _TARGET_BATCH_SIZE:
            asyncio.get_running_loop().call_soon(self._collect_requests, len(self._pending))
        else:
            self._start_batch()

    def _start_batch(self) -> None:
        batch, self._pending = self._pending, []
        _resolve_futures(batch, self._compute_outcomes([request for request, _ in batch]))

    def _compute_outcomes(self, requests: list[Request]) -> list[Result | Exception]:
        try:
            return [*self._handle(requests)]
        except Exception as error:
            if self._can_retry and isinstance(error, UserError) and len(requests) > 1:
                # Retry individually, so that one invalid request does not fail the batch.
                return [self._compute_outcomes([request])[0] for request in requests]
            return [error] * len(requests)


class ThreadBatcher[Request, Result](Batcher[Request, Result]):
    """Calls a blocking `handle` in its own thread. Requests submitted meanwhile form the next batch."""

    _can_retry = False  # `handle` may have written data

    def __init__(self, handle: Callable[[list[Request]], list[Result]]) -> None:
        super().__init__(handle)
        self._executor, self._busy = ThreadPoolExecutor(1, "batcher"), False

    def _start_batch(self) -> None:
        if self._busy or not self._pending:
            return
        batch, self._pending, self._busy = self._pending, [], True

        def finish_batch(done: asyncio.Future[list[Result | Exception]]) -> None:
            self._busy = False
            _resolve_futures(batch, done.result())
            self._start_batch()

        requests = [request for request, _ in batch]
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._executor, self._compute_outcomes, requests).add_done_callback(finish_batch)


def _resolve_futures[Request, Result](
    batch: list[tuple[Request, asyncio.Future[Result]]], outcomes: list[Result | Exception]
) -> None:
    for (_, future), outcome in zip(batch, outcomes, strict=True):
        if future.cancelled():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
