import asyncio

from nextclick import UserError
from nextclick.http.batching import Batcher, ThreadBatcher


def submit_together(batcher_type, requests):
    """Return the outcome of each of `requests`, and the batches that the handler received."""
    batches = []

    def double_values(batch):
        batches.append(batch)
        if min(batch) < 0:
            raise UserError("negative")
        return [2 * value for value in batch]

    async def submit_requests():
        batcher = batcher_type(double_values)
        return await asyncio.gather(*map(batcher.submit_request, requests), return_exceptions=True)

    return [str(outcome) for outcome in asyncio.run(submit_requests())], batches


def test_concurrent_requests_share_one_batch():
    for batcher_type in (Batcher, ThreadBatcher):
        assert submit_together(batcher_type, [1, 2, 3]) == (["2", "4", "6"], [[1, 2, 3]])


def test_invalid_request_does_not_fail_its_batch():
    assert submit_together(Batcher, [1, -1, 3]) == (["2", "negative", "6"], [[1, -1, 3], [1], [-1], [3]])


def test_failed_write_batch_is_not_retried():
    assert submit_together(ThreadBatcher, [1, -1]) == (["negative"] * 2, [[1, -1]])
