import time

import pytest

from nextclick import UserError
from nextclick.http.storefront.tokens import SECRET_VARIABLE, sign_id
from nextclick.settings import load_settings
from tests.app.http_client import start_test_server
from tests.app.sample_data import get_item_ids, train_recommender

ORIGIN, TOKEN, SECRET = "https://shop.example", "a-token-of-enough-length", b"a-secret-of-enough-length"
SETTINGS = {
    "placements": {"home": {"k": 3, "fields": ["price"]}, "email": {"fields": ["brand"]}},
    "storefront": {"origins": [ORIGIN], "placements": ["home"]},
    "http": {"token": TOKEN},
}
ADMIN = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    train_recommender().save(state := tmp_path_factory.mktemp("state"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("NEXTCLICK_TOKEN", raising=False)
        monkeypatch.setenv(SECRET_VARIABLE, SECRET.decode())
        with start_test_server(state, **SETTINGS) as client:
            yield client


def post_from_page(client, route, headers=None, **body):
    return client.post(f"/storefront/{route}", json=body, headers={"origin": ORIGIN} | (headers or {}))


def create_visitor(client):
    """Return a new visitor's token and id."""
    token = post_from_page(client, "visitors").json()["visitor"]
    return token, client.post("/storefront/verify", json={"visitor": token}, headers=ADMIN).json()[
        "visitor_id"
    ]


def post_view(client, item_id, **tokens):
    return post_from_page(client, "events", events=[{"type": "view", "item_id": item_id}], **tokens)


def get_session(client, visitor_id):
    return client.backend.worker.sessionizer.get_context(visitor_id)


def test_view_gets_server_time_and_personalises_list_with_only_placement_fields(client):
    (token, visitor_id), start_ms = create_visitor(client), int(time.time() * 1000)
    assert post_view(client, "i7", visitor=token).json() == {"accepted": 1, "skipped": 0}
    assert start_ms <= get_session(client, visitor_id).times[0] <= time.time() * 1000
    response = post_from_page(client, "recommendations", placement="home", visitor=token)
    expected = client.get(f"/recommendations?placement=home&visitor_id={visitor_id}", headers=ADMIN).json()[
        "items"
    ]
    assert response.json()["items"] == [
        {"item_id": item["item_id"], "fields": item["fields"]} for item in expected
    ]
    assert set(response.json()) == {"id", "items"} and set(expected[0]["fields"]) == {"price"}
    assert response.headers["access-control-allow-origin"] == ORIGIN
    anonymous = post_from_page(client, "recommendations", placement="home").json()["items"]
    assert get_item_ids(anonymous) != get_item_ids(expected)


def test_forged_expired_and_foreign_tokens_neither_read_nor_write(client):
    (token, victim_id), (own_token, own_id) = create_visitor(client), create_visitor(client)
    post_view(client, "i7", visitor=token, user=sign_id(SECRET, "victim"))
    server_key, foreign_key = client.backend.get_signing_key(), b"the key of another deployment"
    for field, target_id, key, other_key in (
        ("visitor", victim_id, server_key, SECRET),
        ("user", "victim", SECRET, server_key),
    ):
        identifier, expiry, signature = sign_id(key, target_id, -1).split(".")
        invalid_tokens = {
            target_id: "invalid",
            sign_id(key, own_id).replace(own_id, target_id): "invalid",
            f"{identifier}.{expiry}.{signature}": "expired",
            f"{identifier}.{int(expiry) + 999}.{signature}": "invalid",
            sign_id(foreign_key, target_id): "invalid",
            sign_id(other_key, target_id): "invalid",
            "é.é.é": "invalid",
        }
        for invalid_token, cause in invalid_tokens.items():
            tokens = {"visitor": own_token, field: invalid_token}
            for response in (
                post_view(client, "i9", **tokens),
                post_from_page(client, "recommendations", placement="home", **tokens),
            ):
                assert response.status_code == 403
                assert response.json()["error"].startswith(field) and cause in response.json()["error"]
            if field == "visitor":
                assert victim_id not in post_from_page(client, "visitors", visitor=invalid_token).text
                assert client.post("/storefront/verify", json=tokens, headers=ADMIN).status_code == 422
    assert post_view(client, "i9", visitor=own_token, user=sign_id(SECRET, victim_id)).status_code == 403
    assert get_session(client, victim_id).items == get_session(client, "victim").items == ("i7",)


def test_renewal_keeps_id_and_signed_user_is_recognised_on_new_device(client):
    (first_token, first_id), (second_token, _) = create_visitor(client), create_visitor(client)
    assert (
        post_from_page(client, "visitors", visitor=first_token).json()["visitor"].startswith(f"{first_id}.")
    )
    user_token = sign_id(SECRET, "ann.lee@example.com")
    post_view(client, "i12", visitor=first_token, user=user_token)
    first, second, logged_out = (
        post_from_page(client, "recommendations", placement="home", visitor=visitor, user=user).json()[
            "items"
        ]
        for visitor, user in ((first_token, user_token), (second_token, user_token), (second_token, None))
    )
    assert first == second != logged_out


@pytest.mark.parametrize(
    "event",
    [
        {"type": "purchase", "item_id": "i1"},
        {"type": "refund", "item_id": "i1"},
        {"type": "view"},
        {"type": "impression"},
        *(
            {"type": "view", "item_id": "i1", key: "1"}
            for key in ("timestamp", "attributes", "visitor_id", "revenue")
        ),
    ],
    ids=str,
)
def test_page_cannot_send_orders_times_or_catalog_data(client, event):
    token, visitor_id = create_visitor(client)
    events = [{"type": "view", "item_id": "i2"}, event]
    assert post_from_page(client, "events", visitor=token, events=events).status_code == 422
    assert not get_session(client, visitor_id).items


def test_page_cannot_add_an_item(client):
    token, visitor_id = create_visitor(client)
    assert post_view(client, "visit spam.example", visitor=token).json() == {"accepted": 0, "skipped": 1}
    assert not get_session(client, visitor_id).items


def test_only_configured_origins_placements_and_options_are_allowed(client):
    for origin in ("", "null", "http://shop.example", f"{ORIGIN}:8443", f"{ORIGIN}.other.example"):
        response = post_from_page(client, "visitors", {"origin": origin})
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    for placement in ("email", "unknown"):
        assert post_from_page(client, "recommendations", placement=placement).status_code == 403
    for option in ({"fields": ["brand"]}, {"k": 1000}, {"rules": {}}, {"visitor_id": "v1"}):
        assert post_from_page(client, "recommendations", placement="home", **option).status_code == 422
    assert (
        post_from_page(client, "recommendations", placement="home", items=["x" * 999] * 99).status_code == 413
    )
    preflight = client.options("/storefront/events", headers={"origin": ORIGIN})
    assert preflight.headers["access-control-allow-headers"] == "content-type"


def test_allowed_origin_gains_no_access_to_other_routes(client):
    for path in ("/clicks", "/catalog", "/storefront/verify", "/dashboard/rule-changes"):
        assert client.post(path).status_code == 401
        response = client.post(path, headers=ADMIN | {"origin": ORIGIN})
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_rate_limit_applies_per_client_behind_proxy_and_token_survives_restart(tmp_path):
    storefront = {"origins": [ORIGIN], "requests_per_minute": 1}
    with start_test_server(tmp_path, model="popular", storefront=storefront) as client:
        responses = [
            post_from_page(client, "visitors", {"x-forwarded-for": addresses})
            for addresses in ("192.0.2.1", "192.0.2.99, 192.0.2.1", "192.0.2.2")
        ]
        assert [response.status_code for response in responses] == [200, 429, 200]
        assert responses[1].headers["access-control-allow-origin"] == ORIGIN
        assert 0 < int(responses[1].headers["retry-after"]) <= 60
    with start_test_server(tmp_path) as client:
        assert client.post("/storefront/verify", json=responses[0].json()).is_success
        assert (
            client.get("/storefront/nextclick.js").status_code
            == post_from_page(client, "visitors").status_code
            == 404
        )


def test_origins_are_normalised_and_validated():
    origins = ["HTTPS://Shop.Example:443/", "http://localhost:8080", "https://café.example"]
    expected = ("https://shop.example", "http://localhost:8080", "https://xn--caf-dma.example")
    assert load_settings(storefront={"origins": origins}).storefront.origins == expected
    for origin in ("*", "shop.example", "https://*.shop.example", "https://shop.example/cart", "null"):
        with pytest.raises(UserError, match=r"storefront\.origins"):
            load_settings(storefront={"origins": [origin]})
