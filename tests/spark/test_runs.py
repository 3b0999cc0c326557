import json

import pyarrow as pa
import pyarrow.parquet as pq

from holo.spark.runs import _read_parquet, open_session


def test_removed_files_of_delta_table_are_not_read(spark, tmp_path):
    for name in ("old", "new"):
        pq.write_to_dataset(
            pa.table({"city": [name], "zip": ["02134"]}), tmp_path, ["zip"], basename_template=name + "{i}"
        )
    actions = [("add", "old"), ("remove", "old"), ("add", "new")]
    (tmp_path / "_delta_log").mkdir()
    for version, (action, name) in enumerate(actions):
        commit = json.dumps({action: {"path": f"zip=02134/{name}0"}})
        (tmp_path / "_delta_log" / f"{version:020}.json").write_text(commit)
    with open_session("local") as session:
        assert list(map(tuple, _read_parquet(session, tmp_path).collect())) == [("new", "02134")]
