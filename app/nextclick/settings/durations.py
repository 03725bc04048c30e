"""Parses durations such as `30m`."""

import re

from nextclick_streams.errors import UserError

_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}


def parse_duration_ms(key: str, text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,5})([smhdw])", text)
    if match is None:
        raise UserError(f"{key} is {text!r}, which is no duration; write it like 90s, 30m, 12h, 28d or 4w")
    return int(match[1]) * _UNIT_MS[match[2]]
