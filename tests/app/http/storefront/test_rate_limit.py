import pytest

from nextclick.http.storefront import rate_limit
from nextclick.http.storefront.rate_limit import ClientResolver, RateLimiter


@pytest.mark.parametrize(
    ("peer_address", "forwarded_for", "expected"),
    [
        ("192.0.2.1", b"", "192.0.2.1"),
        ("192.0.2.1", b"198.51.100.1", "192.0.2.1"),
        ("10.0.0.1", b"198.51.100.1, 192.0.2.1:4711, 10.0.0.2", "192.0.2.1"),
        ("::ffff:10.0.0.1", b"[2001:db8::5]:443", "2001:db8::/64"),
        ("2001:db8::ffff", b"", "2001:db8::/64"),
        ("10.0.0.1", b"192.0.2.1, \xff", "unknown"),
    ],
)
def test_client_is_nearest_untrusted_address(peer_address, forwarded_for, expected):
    assert ClientResolver(["10.0.0.0/8"]).get_client_key(peer_address, forwarded_for) == expected


def test_bucket_refills_and_client_count_is_bounded(monkeypatch):
    monkeypatch.setattr(rate_limit, "MAX_CLIENTS", 2)
    limiter = RateLimiter(30)
    assert [limiter.consume_tokens("a", count, 0) for count in (29, 1, 1, 1)] == [0, 0, 2, 2]
    assert [limiter.consume_tokens("a", 1, 2) for _ in range(2)] == [0, 2]
    assert [limiter.consume_tokens(key, 30, 2) for key in "baca"] == [0, 60, 0, 60]
    assert limiter.consume_tokens("b", 30, 2) == 0
