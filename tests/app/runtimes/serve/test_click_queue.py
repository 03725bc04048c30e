import asyncio
import threading

import pytest

from nextclick.runtimes.serve.click_queue import SLICE_SIZE, ClickQueue


def make_echo_queue(calls):
    def echo_clicks(runs, started):
        calls.append([click for run in runs for click in run])
        if "bad" in calls[-1]:
            raise ValueError("a bad click")
        return runs

    return ClickQueue(threading.RLock(), echo_clicks)


def test_pending_posts_share_one_call_and_get_separate_responses():
    posts = make_echo_queue(calls := [])
    first, second = posts.add_clicks(["a"], 0), posts.add_clicks(["b", "c"], 0)
    assert asyncio.run(posts.get_recommendations(second)) == ["b", "c"]
    assert asyncio.run(posts.get_recommendations(first)) == ["a"]
    assert (calls, len(posts)) == ([["a", "b", "c"]], 0)


def test_clicks_are_processed_in_journal_order_regardless_of_await_order():
    posts = make_echo_queue(calls := [])
    sent = [
        [(post, click) for click in range(size)]
        for post, size in enumerate([3 * SLICE_SIZE + 5, 1, SLICE_SIZE, 2])
    ]
    added = [posts.add_clicks(clicks, 0) for clicks in sent]

    async def await_in_reverse_order():
        return await asyncio.gather(
            *map(posts.get_recommendations, added[::-1]), asyncio.to_thread(posts.process_all)
        )

    assert asyncio.run(await_in_reverse_order())[:-1] == sent[::-1]
    assert [click for call in calls for click in call] == [click for clicks in sent for click in clicks]
    assert max(map(len, calls)) < 2 * SLICE_SIZE


def test_error_propagates_to_request_and_not_to_saving_thread():
    posts = make_echo_queue([])
    failed = posts.add_clicks(["bad"], 0)
    posts.process_all()
    with pytest.raises(ValueError, match="a bad click"):
        asyncio.run(posts.get_recommendations(failed))
    assert asyncio.run(posts.get_recommendations(posts.add_clicks(["good"], 0))) == ["good"]
