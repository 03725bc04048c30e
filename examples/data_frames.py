"""Clicks and a catalogue as data frames, with a shop's own column names. pandas works the same way."""

import polars as pl

from nextclick import Recommender, Rules

products = pl.DataFrame(
    {"product_id": ["007", "008", "009", "010"], "brand": ["acme", "acme", "zenith", "zenith"]}
)
events = pl.DataFrame(
    {
        "shopper": ["ann", "ann", "bob", "bob", "bob"],
        "product_id": ["007", "009", "007", "009", "008"],
        "event_time": [f"2025-04-07 10:0{minute}:00 UTC" for minute in range(5)],
        "event_type": ["view", "view", "view", "purchase", "view"],
    }
)

recommender = Recommender(
    model="neighbours",
    input={"visitor_id": "shopper"},
    rules=Rules(exclude_bought=True, max_per={"brand": 1}),
)
recommender.upsert_items(products)
answers = recommender.observe(events)
print("Positions:", [answer.position for answer in answers])
print("For bob:", sorted(item.item_id for item in recommender.recommend(visitor_id="bob")))
