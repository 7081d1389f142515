"""Reads and writes numbers without rounding them."""

from decimal import Decimal, InvalidOperation


def parse_json_number(literal: str) -> float | str:
    """Return `literal` as a float if that prints as the same value, and otherwise unchanged."""
    number = float(literal)
    try:
        return number if repr(number) == literal or Decimal(repr(number)) == Decimal(literal) else literal
    except InvalidOperation:  # the exponent has over 18 digits
        return literal


def format_number(number: float | Decimal) -> str:
    """Return `number` without an exponent, which many parsers of URLs and forms reject."""
    return format(Decimal(str(number)), "f")
