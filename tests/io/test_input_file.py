import bz2
import gzip
import io
import lzma
import os
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa
import pytest

from holo.errors import InputError
from holo.io.read_options import InputWarning, use_read_options
from holo.io.sources import TableLocation, read_source

FRAME = pd.DataFrame({"zip": ["02108", "60608"], "city": ["Boston", "Cicago"]})
CSV = FRAME.to_csv(index=False).encode()


def build_zip(members):
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_workbook():
    FRAME.to_excel(buffer := io.BytesIO(), index=False, engine="openpyxl")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "suffix"),
    [
        (
            "in.zip",
            build_zip({"d/": "", "d/in.csv": CSV, "__MACOSX/d/._in.csv": "x", "README.txt": "x"}),
            ".csv",
        ),
        ("in.zip", build_zip({"../in.xlsx": build_workbook()}), ".xlsx"),
        ("in.tsv.bz2", bz2.compress(CSV.replace(b",", b"\t")), ".tsv"),
        ("in.csv.xz", lzma.compress(CSV), ".csv"),
        ("in.csv.zst", pa.compress(CSV, "zstd", asbytes=True), ".csv"),
        ("export.xls", CSV, ".csv"),
        ("export.xls", build_workbook(), ".xlsx"),
        ("-", CSV, ".csv"),
        ("-", gzip.compress(CSV), ".csv.gz"),
        ("-", FRAME.to_parquet(), ".parquet"),
        ("-", FRAME.to_json(orient="records", lines=True).encode(), ".json"),
        ("-", build_workbook(), ".xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_archives_misnamed_files_and_standard_input_are_read(
    tmp_path, monkeypatch, read_cells, make_edits, name, content, suffix
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    if name != "-":
        (tmp_path / name).write_bytes(content)
    source = read_source(name)
    assert (source.suffix, read_cells(source)) == (suffix, FRAME.to_dict("list"))
    source.write_copy(tmp_path / f"out{suffix}", make_edits((1, 1, "Chicago")))
    assert read_cells(read_source(f"out{suffix}"))["city"] == ["Boston", "Chicago"]


def test_pipe_is_read(read_cells):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, CSV)
    os.close(write_descriptor)
    assert read_cells(read_source(f"/dev/fd/{read_descriptor}")) == FRAME.to_dict("list")
    os.close(read_descriptor)


def test_zip_with_several_tables_names_them(tmp_path):
    (tmp_path / "in.zip").write_bytes(build_zip({"a.csv": CSV, "b.csv": CSV}))
    with pytest.raises(InputError, match=r"2 tables \(a.csv, b.csv\)"):
        read_source(tmp_path / "in.zip")


@pytest.mark.parametrize(
    "text",
    [
        "1,Ann Lee,Boston,12.50\n2,Bo Diaz,Cicago,7.25\n3,Cy Young,Boston,1.00\n",
        "Ann,Boston,MA\nBo,Cicago,IL\nCy,Boston,MA\n",
        "O1000;2025-01-06;x\nO1001;2025-01-07;y\nO1002;2025-01-08;z\n",
    ],
)
def test_missing_header_is_detected_and_the_first_row_can_be_edited(tmp_path, make_edits, text):
    (tmp_path / "in.csv").write_text(text)
    with pytest.warns(InputWarning, match="--header"):
        source = read_source(tmp_path / "in.csv")
    assert (len(source.table), source.table.column_names[:2]) == (3, ("column_1", "column_2"))
    source.write_copy(tmp_path / "out", make_edits((0, 0, "9")))
    assert (tmp_path / "out").read_text() == text.replace(source.table.columns[0][0].as_py(), "9", 1)


@pytest.mark.parametrize(
    "text",
    [
        "country,2019,2020,2021\nPeru,1500,1600,1700\nChad,1200,1100,1000\n",
        "0,1,2\n1,1,2\n0,0,1\n",
        "sample,400.5,401.0\na,0.5,0.1\nb,0.2,0.4\n",
        "who,Tea,Milk\nAnn,Tea,\nBo,,Milk\n",
        ",name,city\n0,Ann,Ulm\n1,name,city\n",
        "Q1,Q2\nA1,B2\nA2,B1\n",
        "name,city\nAnn,Boston\nname,city\nBo,Ulm\n",
        "type,state,n\ntype,state,1\nkind,city,2\n",
        "id,2020,2020,2021\na,1500,1600,1700\n",
    ],
)
def test_header_that_resembles_data_is_kept(tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    assert read_source(tmp_path / "in.csv").has_header


@pytest.mark.parametrize(
    ("name", "content"), [("in.csv", CSV), ("in.xlsx", build_workbook())], ids=["csv", "xlsx"]
)
def test_header_option_applies_to_tables_but_not_to_labels(tmp_path, read_cells, name, content):
    (tmp_path / name).write_bytes(content)
    with use_read_options(header=False):
        assert read_cells(TableLocation(str(tmp_path / name)).read_source())["column_2"] == [
            "city",
            *FRAME["city"],
        ]
        assert read_source(tmp_path / name).has_header
