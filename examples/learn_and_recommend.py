"""Train a recommender on a shop's history, request recommendations, and save and load it."""

import tempfile
from datetime import UTC, datetime, timedelta

from nextclick import Recommender

recommender = Recommender(k=3)
recommender.upsert_items(
    [
        {"item_id": "tent", "category": "shelter", "price": 240},
        {"item_id": "stove", "category": "cooking", "price": 60},
        {"item_id": "pan", "category": "cooking", "price": 25},
        {"item_id": "lantern", "category": "light", "price": 30},
        {"item_id": "kayak", "category": "boats", "price": 700},
    ]
)

opening = datetime(2025, 4, 7, tzinfo=UTC)
for visit in range(100):
    path = ["tent", "stove", "lantern", "tent"] if visit % 4 else ["kayak", "pan"]
    recommender.observe(
        {
            "visitor_id": f"v{visit}",
            "item_id": item,
            "timestamp": opening + timedelta(hours=visit, minutes=step),
        }
        for step, item in enumerate(path)
    )
recommender.close_sessions()

print("After a tent:", recommender.recommend(["tent"])[0].item_id)

cheap = recommender.recommend(["tent"], rules={"at_most": {"price": 50}})
print("Up to 50:", sorted(item.item_id for item in cheap))

recommender.upsert_items({"item_id": "stove", "available": False})
print("Stove on offer:", "stove" in [item.item_id for item in recommender.recommend(["tent"])])

(pattern,) = recommender.patterns("category")
print(f"In {pattern.support} sessions:", pattern.edges)

with tempfile.TemporaryDirectory() as folder:
    recommender.save(folder)
    print("After a kayak:", Recommender.load(folder).recommend(["kayak"])[0].item_id)
