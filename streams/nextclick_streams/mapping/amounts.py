"""Parses prices and other amounts in common formats: `19.99`, `19,99 €`, `$1,299.00`, `1.299,00`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Literal

DecimalMark = Literal[".", ","]
MAX_AMOUNT = 10**15

_MAX_CHARACTERS = 70
_SCIENTIFIC = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?[eE][+-][0-9]{2}")
_SIGNS = r"[$¢£¥฿\u20a0-\u20c0]"
# Letters before a number must be a currency's, or codes such as A4 would be amounts. Units may follow it.
_ABBREVIATIONS = r"Rs|kr|Kr|S?Fr|Rp|RM|Kč|zł|Ft|KSh|Ksh|Tk|S/|[\u0430-\u044f]{2,3}"
_PREFIX = rf"[A-Z]{{3}}|[A-Z]{{0,2}}{_SIGNS}|(?:{_ABBREVIATIONS})\.?|R(?=\s|.*[.,])"
_AMOUNT = re.compile(
    rf"(-?)(?:{_PREFIX})?\s?(-?[.,]?[0-9][0-9.,'\u2019\s]{{0,30}}?)(?:[.,:][-\u2013\u2014]{{1,2}})?"
    r"\s?(?:[^\d.,\s()-]{1,4}\.?)?"
)
_CURRENCY = re.compile(r"(?<![A-Za-z])[A-Z]{3}(?![A-Za-z$])|[A-Z]{0,2}[$€£¥]")
_CURRENCY_CODES = {"€": "EUR", "£": "GBP", "US$": "USD"}
_ACCOUNTING_NEGATIVE = re.compile(r"\((.*[.,][0-9]{2}\D*)\)|(.*[.,][0-9]{2})-")
_GROUPED = r"-?[1-9][0-9]{{0,2}}(?:{0}[0-9]{{2,3}})*{0}[0-9]{{3}}"
_PATTERNS_BY_MARK: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(rf"(?:-?[0-9]+|{_GROUPED.format(',')})(?:\.[0-9]+)?|-?\.[0-9]+"),
    ",": re.compile(rf"(?:-?[0-9]+|{_GROUPED.format('[.]')})(?:,[0-9]+)?|-?,[0-9]+"),
}


def detect_decimal_mark(text: str) -> DecimalMark | None:
    """Return the decimal mark of `text`: a comma for `12,50`, None for the ambiguous `1.299` or `12`."""
    amounts_by_mark = _parse_by_mark(text)
    return next(iter(amounts_by_mark)) if len(amounts_by_mark) == 1 else None


def parse_amount(text: str, mark: DecimalMark = ".") -> Decimal | None:
    """Return the amount in `text`, or None. `mark` is the column's decimal mark, used only if `text` is ambiguous."""
    amounts_by_mark = _parse_by_mark(text)
    return amounts_by_mark.get(mark, next(iter(amounts_by_mark.values()), None))


def _parse_by_mark(text: str) -> dict[DecimalMark, Decimal]:
    return _parse_by_mark_cached(text) if len(text) <= _MAX_CHARACTERS else {}


@lru_cache(2**16)
def _parse_by_mark_cached(text: str) -> dict[DecimalMark, Decimal]:
    if _SCIENTIFIC.fullmatch(text):
        return dict.fromkeys(_PATTERNS_BY_MARK, Decimal(text))
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    # Spreadsheets escape a leading minus with an apostrophe, and accountants write (5.00) or 5.00- for -5.00.
    text = text.strip().removeprefix("'")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    match = _AMOUNT.fullmatch(text)
    digits = re.sub(r"[^0-9.,-]", "", match[1] + match[2]) if match else ""
    return {
        mark: Decimal(digits.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _PATTERNS_BY_MARK.items()
        if pattern.fullmatch(digits)
    }


def infer_decimal_mark(texts: Iterable[str]) -> DecimalMark | None:
    """Return the decimal mark of most unambiguous `texts`, or None if there are none."""
    counts = Counter(filter(None, map(detect_decimal_mark, texts)))
    return counts.most_common(1)[0][0] if counts else None


def is_ambiguous_amount(text: str) -> bool:
    return len(set(_parse_by_mark(text).values())) > 1


def convert_amount(value: object, mark: DecimalMark | None = None) -> Decimal | None:
    """Return the amount in the text or number `value`, or None if it has none below MAX_AMOUNT."""
    if isinstance(value, str):
        amount = parse_amount(value, mark or ".")
    elif isinstance(value, Real | Decimal) and not isinstance(value, bool) and value == value:
        amount = Decimal(value) if isinstance(value, int) else Decimal(str(value))
    else:
        return None
    return amount if amount is not None and -MAX_AMOUNT < amount < MAX_AMOUNT else None


def find_currency(value: object) -> str | None:
    """Return the currency code or major currency sign in an amount such as `20 USD`. `$` and `¥` stay signs."""
    match = _CURRENCY.search(value[:_MAX_CHARACTERS]) if isinstance(value, str) else None
    return _CURRENCY_CODES.get(match[0], match[0]) if match else None
