"""Placeholder values that trackers and exports write for a missing value, item or visitor."""


def _expand_case_variants(*words: str) -> frozenset[str]:
    """Precompute the case variants of `words`, so that a membership test is one lookup."""
    return frozenset(form for word in words for form in (word, word.lower(), word.upper(), word.title()))


EMPTY = frozenset({"", "\\N"})
MISSING = EMPTY | {"null", "NULL", "undefined", "(not set)", "NaN", "nan", "N/A", "n/a", "(no genres listed)"}
MISSING |= {"#N/A", "#REF!", "#VALUE!", "#DIV/0!"}
# `NA` and `0` are excluded, because they occur as real item ids.
ITEM_PLACEHOLDERS = MISSING | _expand_case_variants(
    *("null", "undefined", "None", "NaN", "nil", "(none)", "(null)", "(not set)", "not set", "<NA>", "<nil>"),
    *("[object Object]", " ", "00000000-0000-0000-0000-000000000000"),
)
# Each of these would merge unrelated visitors. Whether `0` is a placeholder depends on the other ids.
VISITOR_PLACEHOLDERS = ITEM_PLACEHOLDERS | _expand_case_variants(
    *("anonymous", "anonymous_user", "AnonymousUser", "guest", "unknown", "not_logged_in", "false"),
    *("-", "-1", "-1.0", "0" * 32, "{00000000-0000-0000-0000-000000000000}"),
)
# Cookies and local storage keep the quotes of a JSON-encoded value.
VISITOR_PLACEHOLDERS |= {
    f"{quote}{word}{quote}" for word in VISITOR_PLACEHOLDERS for quote in ('"', "'", "%22")
}
EVENT_PLACEHOLDERS = VISITOR_PLACEHOLDERS | {"NA"}
# E-commerce platforms assign user id 0 to every guest. Treating it as a login would merge their histories.
USER_PLACEHOLDERS = EVENT_PLACEHOLDERS | _expand_case_variants(
    "0", "0.0", "anon", "guest_user", "logged_out", "not logged in"
)


def normalize_visitor_id(visitor_id: str | None) -> str | None:
    """Return `visitor_id`, or None if it is a placeholder such as `guest`."""
    return None if visitor_id in VISITOR_PLACEHOLDERS else visitor_id
