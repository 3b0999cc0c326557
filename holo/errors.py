"""User-facing errors and warnings."""

from collections.abc import Iterable
from difflib import get_close_matches

_MIN_SUGGESTION_SIMILARITY = 0.5  # difflib ratio
_MAX_LISTED_NAMES = 12


class InputError(ValueError):
    """Bad input or usage. The message names the cause and the remedy."""


class DriftWarning(UserWarning):
    """A column of a batch differs so much from the training table that it was left unchanged."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name nearest to `name`, or lists them if none is near."""
    names_by_casefold = {option.casefold(): option for option in valid_names}
    nearest = get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if nearest:
        return f"Did you mean {names_by_casefold[nearest[0]]!r}?"
    listed_names = ", ".join(map(repr, list(names_by_casefold.values())[:_MAX_LISTED_NAMES]))
    return f"Choose from {listed_names}{', ...' if len(names_by_casefold) > _MAX_LISTED_NAMES else '.'}"
