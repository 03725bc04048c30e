import pytest

from nextclick import Recommender, UserError
from tests.app.sample_data import DAY, MINUTE, START, make_clicks

HOUR = 60 * MINUTE
MIDNIGHT = START // DAY * DAY


def observe_hour(recommender, hour):
    """Observe sessions on the item `h<hour>`, and later clicks that close them."""
    start = MIDNIGHT + hour * HOUR
    for name, item, timestamp in (("a", f"h{hour}", start), ("b", "other", start + 45 * MINUTE)):
        for n in range(3):
            recommender.observe(make_clicks(f"{name}{hour}-{n}", [item], timestamp + n))


def get_learned_hours(recommender):
    item_ids = (item.item_id for item in recommender.recommend(k=50))
    return sorted(int(item_id[1:]) for item_id in item_ids if item_id != "other")


@pytest.mark.parametrize(
    ("learning", "expected"),
    [
        ({}, [[1], [1, 12], [1, 12, 25], [1, 12, 25, 49]]),
        ({"update_every": "1d"}, [[], [], [1, 12], [1, 12, 25]]),
        ({"freeze_after": "20h"}, [[1], [1, 12], [1, 12], [1, 12]]),
        ({"freeze_after": "2h", "update_every": "1d"}, [[], [], [1], [1]]),
    ],
)
def test_model_learns_on_schedule_across_saves(tmp_path, learning, expected):
    recommender, learned = Recommender(model="popular", learning=learning), []
    for hour in (1, 12, 25, 49):
        observe_hour(recommender, hour)
        learned.append(get_learned_hours(recommender))
        recommender.save(tmp_path)
        recommender = Recommender.load(tmp_path)
    assert learned == expected
    assert recommender._runtime.learner.mining.miner.sessions == 21


def test_batch_that_crosses_midnight_is_learned_only_up_to_midnight():
    recommender = Recommender(model="popular", learning={"update_every": "1d"})
    observe_hour(recommender, 1)
    clicks = [
        make_clicks(f"{name}{hour}", [f"h{hour}"], MIDNIGHT + hour * HOUR)
        for hour in (22, 25, 30)
        for name in "ab"
    ]
    recommender.observe([click for (click,) in clicks])
    assert get_learned_hours(recommender) == [1, 22]


def test_invalid_duration_names_the_setting():
    with pytest.raises(UserError, match=r"learning\.update_every is 'nightly'"):
        Recommender(learning={"update_every": "nightly"})
