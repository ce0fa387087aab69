"""The two failures users see. They live in the lowest layer so that every layer can raise them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import SupportsInt


class InputError(Exception):
    """Bad input or a missing tool: exit status 2. The message names the place and the fix."""


class CheckFailed(Exception):
    """No certificate, a mismatch or a missed budget: exit status 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the first few."""
    choices = list(known)
    by_case = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(name.casefold(), by_case, n=1)
    if nearest:
        return f"Did you mean {by_case[nearest[0]]!r}?"
    if not choices:
        return "There are none to choose from."
    return f"Choose from: {', '.join(choices[:24])}{', ...' if len(choices) > 24 else ''}."


def counted(number: SupportsInt, noun: str) -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{int(number):,} {noun}{'s' * (int(number) != 1)}"
