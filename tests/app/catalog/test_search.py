import pytest

from nextclick import Recommender
from tests.app.sample_data import START, make_clicks

TITLES = {
    "mug": "Caf\u00e9 Cr\u00e8me mug",
    "shirt": "Men\u2019s shirt",
    "plain": "Heart",
    "phone": "\u624b\u673a",
}


@pytest.fixture(scope="module")
def engine():
    recommender = Recommender(model="popular")
    recommender.upsert_items(
        {"item_id": f"h{n}", "title": f"Heart no. {n}", "brand": "Acme"} for n in range(50)
    )
    recommender.upsert_items({"item_id": item_id, "title": title} for item_id, title in TITLES.items())
    recommender.upsert_items({"item_id": "h49", "category": ["Gifts", "Covers"], "partial": True})
    for n in range(3):
        recommender.observe(make_clicks(f"v{n}", ["h42", "h7", "unlisted-heart"][: n + 1], START))
    recommender.close_sessions()
    recommender.recommend()
    return recommender._runtime.worker.engine


def test_exact_match_and_popular_items_come_first_and_pages_cover_all_matches(engine):
    assert engine.search_items("HEART", 4) == (["plain", "h42", "h7", "unlisted-heart"], 52)
    pages = [engine.search_items("heart", 20, offset)[0] for offset in (0, 20, 40)]
    assert len({item_id for page in pages for item_id in page}) == 52


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cafe creme", ["mug"]),
        ("men's", ["shirt"]),
        ("MENS", ["shirt"]),
        ("\u624b", ["phone"]),
        ("acme covers", ["h49"]),
        ("nothing", []),
    ],
)
def test_search_folds_text_and_covers_title_brand_and_category(engine, text, expected):
    assert engine.search_items(text, 10) == (expected, len(expected))
