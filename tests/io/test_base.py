from threading import Event

import pytest

from holo.errors import InputError
from holo.io.base import prefetch_items


def test_prefetching_runs_one_item_ahead_and_raises_in_order():
    is_second_produced = Event()

    def produce_items():
        yield 0
        is_second_produced.set()
        yield None
        raise InputError("bad chunk")

    items = prefetch_items(produce_items())
    assert next(items) == 0 and is_second_produced.wait(10)
    assert next(items) is None
    with pytest.raises(InputError, match="bad chunk"):
        next(items)
