import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nextclick.http.api import MAX_EVENTS
from tests.app.http_client import LATER, fetch_recommendations, start_test_server
from tests.app.sample_data import MINUTE, get_item_ids, get_item_numbers, make_clicks, train_recommender


@pytest.fixture
def client(tmp_path):
    train_recommender().save(tmp_path)
    with start_test_server(tmp_path) as client:
        yield client


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    train_recommender().save(state)
    with start_test_server(state) as client:
        yield client


def test_post_clicks_returns_recommendations_and_updates_session(shared_client):
    first_response = shared_client.post("/clicks", json=make_clicks("ann", ["i4"], LATER)[0]).json()
    second_response = shared_client.post(
        "/clicks", json=make_clicks("ann", ["i5", "i6"], LATER + MINUTE)
    ).json()
    assert (first_response["accepted"], second_response["accepted"]) == (1, 2)
    assert [
        recommendation["position"]
        for recommendation in first_response["recommendations"] + second_response["recommendations"]
    ] == [1, 2, 3]
    last = second_response["recommendations"][-1]["items"]
    assert (
        fetch_recommendations(shared_client, "visitor_id=ann")
        == last
        == fetch_recommendations(shared_client, "item_id=i4&item_id=i5&item_id=i6")
    )
    assert shared_client.post("/recommendations", json={"items": ["i4", "i5", "i6"]}).json()["items"] == last


def test_post_clicks_skips_duplicate_event_id(shared_client):
    click = make_clicks("bob", ["i4"], LATER, event_id="e1")
    assert [shared_client.post("/clicks", json=click).json()["skipped"] for _ in range(2)] == [0, 1]


def test_rules_in_query_and_body_give_equal_results(shared_client):
    query = "only=category:hats&only=category:socks&without=brand:acme&at_least=price:20&at_most=price:240"
    actual = fetch_recommendations(shared_client, f"item_id=i0&{query}&blocked=i5")
    assert sorted(get_item_numbers(actual)) == [7, 11, 13, 17, 19, 23]
    rules = {"only": {"category": ["hats", "socks"]}, "without": {"brand": "acme"}, "blocked": ["i5"]}
    rules |= {"at_least": {"price": 20}, "at_most": {"price": 240}}
    assert (
        shared_client.post("/recommendations", json={"items": ["i0"], "rules": rules}).json()["items"]
        == actual
    )
    assert len(fetch_recommendations(shared_client, "item_id=i0&max_per=brand:2")) == 4


def test_similar_matches_recommendations_and_excludes_input_item(shared_client):
    recommendation = shared_client.get("/similar?item_id=i10&k=5&without=category:hats").json()
    assert recommendation["model"].startswith("neighbours@")
    assert recommendation["items"] == fetch_recommendations(
        shared_client, "item_id=i10&k=5&without=category:hats"
    )
    assert "i10" not in get_item_ids(recommendation["items"]) and not recommendation["items"][0][
        "reason"
    ].startswith("fallback")


def test_catalog_update_applies_to_next_response(client):
    before = get_item_ids(fetch_recommendations(client, "item_id=i4"))
    assert client.post("/catalog", json={"item_id": before[0], "available": False}).json() == {"accepted": 1}
    item_lists = [
        fetch_recommendations(client, "item_id=i4"),
        fetch_recommendations(client, ""),
        client.get("/similar?item_id=i4").json()["items"],
        client.post("/clicks", json=make_clicks("cat", ["i4"], LATER)).json()["recommendations"][0]["items"],
    ]
    assert all(before[0] not in get_item_ids(items) and len(items) == 20 for items in item_lists)
    client.post("/catalog", json=[{"item_id": before[0], "available": True}])
    assert get_item_ids(fetch_recommendations(client, "item_id=i4")) == before


def test_responses_return_markup_as_json_with_nosniff(client):
    markup = "<script>alert(1)</script>:=1+1"
    client.post("/catalog", json={"item_id": markup, "attributes": {"category": markup}})
    for response in (
        client.get("/recommendations", params={"only": f"category:{markup}"}),
        client.get("/recommendations", params={markup: 1}),
    ):
        assert markup in response.text
        assert response.headers["content-type"] == "application/json"
        assert response.headers["x-content-type-options"] == "nosniff"


def test_post_clicks_maps_segment_events(tmp_path):
    event = {"anonymousId": "a", "timestamp": "2023-11-14T22:13:20Z", "properties": {"product_id": "p"}}
    with start_test_server(tmp_path, format="segment", model="popular") as client:
        response_json = client.post(
            "/clicks", json=[event | {"event": "Product Viewed"}, event | {"event": "Signed Up"}]
        ).json()
    assert (
        response_json["accepted"],
        response_json["skipped"],
        response_json["recommendations"][0]["item_id"],
    ) == (1, 1, "p")


def test_post_clicks_rejects_batch_and_reports_invalid_event_index(shared_client):
    valid_clicks = make_clicks("hal", ["i1"], LATER)
    response = shared_client.post(
        "/clicks", json=[*valid_clicks, valid_clicks[0] | {"timestamp": "2099-01-01T00:00:00Z"}]
    )
    assert response.status_code == 422 and "event 2 of 2" in response.json()["error"]
    assert shared_client.post("/clicks", json=valid_clicks).json()["recommendations"][0]["position"] == 1


@pytest.mark.parametrize(
    ("request_line", "body", "status", "message"),
    [
        ("POST /clicks", b"{broken", 422, "not JSON"),
        ("POST /clicks", b"", 422, "not JSON"),
        ("POST /clicks", b'[{"item_id": "\xff"}]', 422, "UTF-8"),
        ("POST /clicks", b"[" * 100_000, 422, "JSON"),
        ("POST /clicks", b"[" + b"{}," * MAX_EVENTS + b"{}]", 413, "several requests"),
        ("POST /catalog", b'{"brand": "acme"}', 422, "no item id"),
        ("POST /recommendations", b'{"itmes": []}', 422, "did you mean 'items'"),
        ("POST /recommendations", b'{"rules": {"max_per": {"brand": 0}}}', 422, "max_per"),
        ("GET /recommendations?k=0", b"", 422, "query: k"),
        ("GET /recommendations?brand=acme", b"", 422, "unknown parameter 'brand'"),
        ("GET /recommendations?onyl=brand:acme", b"", 422, "did you mean 'only'"),
        ("GET /recommendations?only=acme", b"", 422, "ATTRIBUTE:VALUE"),
        ("GET /recommendations?without=brnad:acme", b"", 422, "did you mean 'brand'"),
        ("GET /recommendations?at_most=price:cheap", b"", 422, "at_most"),
        ("GET /recommendations?at_most=price:1&at_most=price:2", b"", 422, "twice"),
        ("GET /similar", b"", 422, "item_id"),
        ("DELETE /visitors/", b"", 422, "visitor_id"),
        ("GET /recommend", b"", 404, "/docs"),
    ],
    ids=lambda value: str(value)[:45],
)
def test_invalid_request_returns_status_and_cause(shared_client, request_line, body, status, message):
    response = shared_client.request(*request_line.split(), content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


KEYS = [
    "item_id",
    "visitor_id",
    "timestamp",
    "attributes",
    "items",
    "k",
    "rules",
    "only",
    "max_per",
    "blocked",
]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(body=JSON)
def test_arbitrary_json_causes_no_server_error(client, body):
    for path in ("/clicks", "/catalog", "/recommendations"):
        assert client.post(path, json=body).status_code in (200, 422)


def test_invalid_request_does_not_fail_its_batch(shared_client, monkeypatch):
    queries, batch_sizes = ["item_id=i1", "item_id=i1&without=brnad:acme", "item_id=i2&k=3"], []
    expected = [fetch_recommendations(shared_client, query) for query in queries[::2]]
    backend, barrier = shared_client.backend, asyncio.Barrier(len(queries))
    get_context, recommend_batch = backend.get_context, backend.worker.recommend_batch

    async def get_context_together(visitor_id):
        await barrier.wait()
        return await get_context(visitor_id)

    def record_batch_size(requests, **options):
        batch_sizes.append(len(requests))
        return recommend_batch(requests, **options)

    monkeypatch.setattr(backend, "get_context", get_context_together)
    monkeypatch.setattr(backend.worker, "recommend_batch", record_batch_size)
    with ThreadPoolExecutor(len(queries)) as pool:
        responses = list(
            pool.map(shared_client.get, [f"/recommendations?visitor_id=new&{query}" for query in queries])
        )
    assert batch_sizes[0] == 3 and [response.status_code for response in responses] == [200, 422, 200]
    assert [response.json()["items"] for response in responses[::2]] == expected


def test_concurrent_click_posts_receive_matching_responses(shared_client):
    posts = [make_clicks(f"crowd{n}", ["i1"] * (1 + n * 37 % 150), LATER) for n in range(24)]
    with ThreadPoolExecutor(12) as pool:
        response_json = list(pool.map(lambda post: shared_client.post("/clicks", json=post).json(), posts))
    for post, body in zip(posts, response_json, strict=True):
        actual = [
            (recommendation["visitor_id"], recommendation["position"])
            for recommendation in body["recommendations"]
        ]
        assert actual == [(click["visitor_id"], n) for n, click in enumerate(post, 1)]


def test_dashboard_overview_counts_posted_clicks(client):
    assert "text/html" in client.get("/").headers["content-type"]
    before = client.get("/dashboard/overview").json()["summary"]["clicks"]
    client.post("/clicks", json=make_clicks("ida", ["i1", "i2"], LATER))
    client.backend.wait_for_learner()
    assert client.get("/dashboard/overview").json()["summary"]["clicks"] == before + 2


def test_metrics_report_click_count_lag_and_store_sizes(client):
    client.post("/clicks", json=make_clicks("jo", ["i1", "i2"], LATER))
    lines = client.get("/metrics").text.splitlines()
    assert "nextclick_answer_seconds_count 2.0" in lines
    assert 'nextclick_lag_messages{role="learner"} 2.0' in lines
    assert 'nextclick_store_size{role="worker",store="open_sessions"} 1.0' in lines
    assert 'nextclick_store_size{role="learner",store="catalog_items"} 30.0' in lines


def test_metrics_count_requests_errors_rejects_and_fallbacks_with_bounded_labels(tmp_path):
    train_recommender().save(tmp_path)
    with start_test_server(tmp_path, placements={"home": {"k": 3}}) as client:
        for n in range(50):
            client.get(f"/recommendations?placement=home{'&item_id=i1' if n < 30 else ''}")
            client.get(f"/recommendations?placement=unknown-{n}")
            client.get(f"/unknown-{n}")
            client.post("/clicks", json={"visitor_id": "v", "timestamp": LATER})
        text = client.get("/metrics").text
    home, clicks = 'placement="home",route="GET /recommendations"', 'route="POST /clicks"'
    assert "unknown" not in text
    assert {
        f'nextclick_http_requests_total{{{home},status="200"}} 50.0',
        f"nextclick_http_errors_total{{{home}}} 0.0",
        f"nextclick_http_fallbacks_total{{{home}}} 20.0",
        f"nextclick_http_request_seconds_count{{{home}}} 50.0",
        'nextclick_http_errors_total{placement="",route="GET /recommendations"} 50.0',
        'nextclick_http_errors_total{placement="",route="other"} 50.0',
        f'nextclick_http_rejected_events_total{{cause="no item_id",{clicks}}} 50.0',
    } <= set(text.splitlines())


def test_response_limit_uses_k_of_click_placement(tmp_path):
    settings = {"model": "popular", "k": 1, "placement": "long", "placements": {"long": {"k": 1000}}}
    with start_test_server(tmp_path, **settings) as client:
        response = client.post("/clicks", json=make_clicks("v", ["i1"] * 501))
    assert response.status_code == 413 and "over 500 clicks" in response.json()["error"]


def test_offset_and_list_rules_apply_in_query_and_body(shared_client):
    full_list = get_item_ids(fetch_recommendations(shared_client, "item_id=i0&k=8"))
    assert get_item_ids(fetch_recommendations(shared_client, "item_id=i0&k=5&offset=3")) == full_list[3:]
    query = (
        "same_as_source=brand&different_from_source=category&without_containing=category:SOCK&diversity=0.5"
    )
    items = fetch_recommendations(shared_client, f"item_id=i0&{query}")
    assert sorted(get_item_numbers(items)) == [2, 8, 14, 20, 26]
    rules = {"same_as_source": ["brand"], "only_containing": {"category": ["HAT"]}, "diversity": 0.5}
    assert (
        shared_client.post("/recommendations", json={"items": ["i0"], "rules": rules}).json()["items"]
        == items
    )


def test_get_visitor_returns_stored_data_until_deletion(client):
    client.post("/clicks", json=make_clicks("a/b", ["i28", "i29"], LATER, user_id="kim"))
    text = client.get("/visitors/kim").raise_for_status().text
    assert all(value in text for value in ("a/b", "i28", "i29"))
    client.delete("/visitors/a%2Fb").raise_for_status()
    assert "i28" not in client.get("/visitors/a%2Fb").raise_for_status().text
