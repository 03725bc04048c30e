from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick import Rules, UserError
from nextclick.serving.query import PARAMETERS, parse_query
from nextclick.serving.request import RecommendationRequest


def test_query_supports_all_request_fields():
    query = (
        "item_id=007&item_id=a%2Cb&visitor_id=v+1&k=3&kind=similar&goal=cart&placement=home&fields=title,price"
        "&candidates=1%2C2&candidates=3&exclude=seen&exclude_bought=true&explore=0&blocked=x&only=tag:a:b"
        "&only=tag:c,d&without=adult:true&at_least=added:2024-01-31&at_most=price:9.5&max_per=brand:2"
        "&boost=tag:a:b:1.5&pin=sku:9:2"
    )
    assert parse_query(query) == RecommendationRequest(
        items=["007", "a,b"],
        visitor_id="v 1",
        k=3,
        kind="similar",
        goal="cart",
        placement="home",
        fields=("title", "price"),
        candidates=["1", "2", "3"],
        rules=Rules(
            exclude="seen",
            exclude_bought=True,
            explore=0,
            blocked=("x",),
            only={"tag": ["a:b", "c,d"]},
            without={"adult": ["true"]},
            at_least={"added": "2024-01-31"},
            at_most={"price": 9.5},
            max_per={"brand": 2},
            boost={"tag": {"a:b": 1.5}},
            pin={"sku:9": 2},
        ),
    )


def test_rule_ids_may_be_comma_separated():
    rules = parse_query("blocked=a,b&without=item_id:c,d").rules
    assert {"a", "b", "a,b"} == set(rules.blocked) and {"c", "d"} < set(rules.without["item_id"])


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ("onyl=brand:a", "did you mean 'only'"),
        ("only=brand", "only=ATTRIBUTE:VALUE"),
        ("boost=brand:2", "ATTRIBUTE:VALUE:FACTOR"),
        ("at_least=added:yesterday", "'added'.*a date like 2024-01-31"),
        ("at_most=price:nan", "'price'.*a number"),
        ("kind=best", "bestsellers"),
        ("k=1&k=2", "give it once"),
        ("k=1001", "1000"),
        ("pin=a:1&pin=b:1", "one position"),
    ],
)
def test_invalid_query_is_rejected_with_hint(query, hint):
    with pytest.raises(UserError, match=hint):
        parse_query(query)


@given(
    st.lists(st.tuples(st.sampled_from(sorted(PARAMETERS)), st.text("a1:,-.%& é", max_size=6)), max_size=3)
)
def test_arbitrary_query_parses_or_raises_user_error(pairs):
    try:
        request = parse_query(urlencode(pairs))
    except UserError as error:
        assert str(error).startswith("query: ")
    else:
        assert {value for name, value in pairs if name == "item_id"} <= set(request.items)
