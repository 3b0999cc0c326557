"""Optimistic concurrency: a change is refused if its items changed after the client displayed them."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from holo.errors import InputError


class ConflictError(InputError):
    """A request conflicts with the state of the review, so repeating it unchanged would fail again."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details  # added to the response


class RevisionLog:
    """Numbers the changes of a review, and records the item ids that each one touched."""

    def __init__(self) -> None:
        self.revision = 0
        self.displayed_revision: int | None = None  # of the current request's client; None skips the checks
        self._changes: dict[Hashable, list[tuple[int, np.ndarray]]] = defaultdict(list)

    def increment_revision(self) -> None:
        self.revision += 1

    def record_change(self, scope: Hashable, ids: np.ndarray) -> None:
        """Record a change of the items `ids`, which are unique within `scope`."""
        self.increment_revision()
        self._changes[scope].append((self.revision, ids))

    def find_unseen_ids(self, scope: Hashable) -> np.ndarray:
        """Return the ids in `scope` that changed after `displayed_revision`."""
        displayed_revision = self.revision if self.displayed_revision is None else self.displayed_revision
        unseen_ids = [ids for revision, ids in self._changes[scope] if revision > displayed_revision]
        return np.concatenate([np.empty(0, np.int64), *unseen_ids])


def check_unchanged(is_changed: bool, subject: str = "this") -> None:
    """Raise `ConflictError` if `is_changed`. `subject` is the object of the message."""
    if is_changed:
        raise ConflictError(
            f"Nothing was saved, because another tab or program changed {subject} meanwhile. "
            "Check the current state, and decide again."
        )
