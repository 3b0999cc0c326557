import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import holo
import holo.spark
from holo.datasets.generators import make_orders

SPECIAL_NAME = "zip.`code` ${x}"
RULES = [
    f'"{SPECIAL_NAME}", unit_price -> city tolerate 50%',
    "never t1.sku = t2.sku and t1.quantity > t2.quantity and t1.ordered_on < t2.ordered_on",
    "never t1.quantity > t2.quantity and t1.unit_price > 30 * t2.unit_price",
    "required state",
]


@pytest.fixture(scope="module")
def orders():
    frame = make_orders(1500, 1).dirty.rename(columns={"zip": SPECIAL_NAME})
    frame.loc[::3, "unit_price"] += "0"  # equal as numbers, and so one group
    frame.loc[5] = ""
    return pa.Table.from_pandas(frame, preserve_index=False)


def test_check_equals_in_memory_check(to_spark, orders):
    expected = holo.check(orders, RULES, key="order_id")
    result = holo.spark.check(to_spark(orders), RULES, key="order_id", task_rows=400)
    assert expected.rules["violations"].all()
    assert_frame_equal(result.rules, expected.rules)
    assert result.violations.toArrow().to_pylist() == pa.table(expected.violations).to_pylist()
    assert (result.row_count, bool(result)) == (1499, False)


def test_check_rejects_rule_that_exceeds_max_task_rows(to_spark, orders):
    with pytest.raises(holo.InputError, match="needs 1,499 rows in one task"):
        holo.spark.check(to_spark(orders), RULES[2], max_task_rows=1000)


def test_check_rejects_non_spark_frame_and_unknown_column(to_spark, orders):
    with pytest.raises(holo.InputError, match="For a table in memory"):
        holo.spark.check(orders, RULES)
    with pytest.raises(holo.InputError, match="Did you mean 'city'"):
        holo.spark.check(to_spark(orders), "required citty")
