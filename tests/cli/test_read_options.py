import json
from pathlib import Path

import pandas as pd

import holo
from holo.io.replay import ReplayCommand

TOWNS = ["Győr", "Ulm", "Bonn"]


def test_read_options_reach_the_table_the_rules_and_later_commands(run_holo):
    Path("in.csv").write_bytes("".join(f"{town},x\n" for town in TOWNS * 10).encode("cp1250"))
    Path("gate.txt").write_bytes("column_1 != 'Győr'\n".encode("cp1250"))
    assert (
        "Warning: The encoding of in.csv is uncertain"
        in run_holo("check in.csv --rules gate.txt --no-header", exit_code=1).stderr
    )
    options = "--encoding cp1250 --no-header"
    assert "Warning" not in run_holo(f"check in.csv --rules gate.txt {options}", exit_code=1).stderr
    assert set(pd.read_csv("checked/violations.csv")["values"]) == {"column_1=Győr"}
    run_holo(f"clean in.csv --out second {options}")
    replay = ReplayCommand.from_summary(json.loads(Path("second/summary.json").read_text()), Path("second"))
    assert options in " ".join(replay.to_arguments(Path("second")))
    assert replay.get_locations()[0].read_source().table.columns[0].to_pylist() == TOWNS * 10
    assert "Győr" in run_holo("query second", "SELECT DISTINCT column_1 FROM t").stdout
    assert (
        "'klingon' is not a text encoding" in run_holo("dedupe in.csv --encoding klingon", exit_code=2).stderr
    )
    check = holo.check(pd.DataFrame({"column_1": TOWNS}), Path("gate.txt"), encoding="cp1250")
    assert check.violations["row"].tolist() == [0]
