"""Computes the revenue and currency of an order line or a refund."""

from decimal import Decimal
from typing import Any

from nextclick_streams.mapping.amounts import MAX_AMOUNT, DecimalMark, convert_amount, find_currency
from nextclick_streams.mapping.values import Rejected, format_value

# In order of precedence. The first that has a value is used.
AMOUNT_FIELDS = ("usd_revenue", "usd_price", "revenue", "price", "usd_refund_total", "refund_total")
REVENUE_INPUTS = ("quantity", "item_id", *AMOUNT_FIELDS)
CURRENCY_INPUTS = ("currency", "item_id", *AMOUNT_FIELDS)
_MAX_CURRENCY_CHARACTERS = 10


class MoneyConverter:
    def __init__(self, decimal_mark: DecimalMark | None) -> None:
        self.decimal_mark = decimal_mark

    def parse_field(self, field: str, value: Any) -> Decimal | None:
        if value is None:
            return None
        if (amount := convert_amount(value, self.decimal_mark)) is None:
            raise Rejected(f"{field} is {format_value(value)}; write a number", f"bad {field}")
        return amount

    def compute_total(self, quantity: Any, item_id: Any, *amounts: Any) -> float | None:
        """Return the line's total from the values of REVENUE_INPUTS. It is negative for a return."""
        field, value = _select_amount(item_id, amounts)
        if (amount := self.parse_field(field.removeprefix("usd_"), value)) is None:
            return None
        count = self.parse_field("quantity", quantity) or 1
        total = float(abs(amount * count if field.endswith("price") else amount))
        if total >= MAX_AMOUNT:
            raise Rejected(f"price times quantity is {total:g}; the limit is {MAX_AMOUNT:g}", "bad revenue")
        return -total if total and (amount < 0 or count < 0) else total

    def convert_currency(self, currency: Any, item_id: Any, *amounts: Any) -> str | None:
        """Return the currency of `compute_total`, from the values of CURRENCY_INPUTS."""
        field, value = _select_amount(item_id, amounts)
        if field.startswith("usd_"):
            return "USD"
        if currency is None:
            return find_currency(value)
        # ISO 4217 also has numeric codes.
        code = str(currency).strip().upper() if type(currency) is str or currency in range(1000) else ""
        if not 0 < len(code) <= _MAX_CURRENCY_CHARACTERS or not code.isprintable():
            raise Rejected(f"currency is {format_value(currency)}; write a code such as EUR", "bad currency")
        return find_currency(code) or code


def _select_amount(item_id: Any, amounts: tuple[Any, ...]) -> tuple[str, Any]:
    for field, value in zip(AMOUNT_FIELDS, amounts, strict=True):
        if value is not None and (item_id is None or not field.endswith("refund_total")):
            return field, value
    return "", None
