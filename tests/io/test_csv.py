import csv
import gzip
import io

import pytest

from holo.errors import InputError
from holo.io.sources import read_source
from holo.table.table import MAX_CELL_LENGTH, MAX_COLUMNS

ROWS = [["zip", "city", "price"], ["60608", "Cicago", "1,5"], ["00901", "München", "€"], ["10005", "NA", ""]]
EXPECTED = {name: list(column) for name, *column in zip(*ROWS, strict=True)}


def format_csv(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="in.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *((format_csv(), name) for name in ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32")),
        ("\ufeff" + format_csv(), "utf-16-be"),
        *((format_csv(delimiter=separator), "utf-8") for separator in ";\t|"),
        *((format_csv(lineterminator=end), "utf-8") for end in ("\r\n", "\r")),
        (format_csv(quoting=csv.QUOTE_ALL), "utf-8"),
        (format_csv().rstrip(), "utf-8"),
        ("sep=:\n" + format_csv(delimiter=":"), "utf-8"),
        ("Orders\n" + format_csv(), "utf-8"),
        ("Orders, first quarter\n\n" + format_csv(), "utf-8"),
        ("Orders;;\n;;\n" + format_csv(delimiter=";") + ";;\n;;\n", "utf-8"),
        ("\n" + format_csv().replace("\n", "\n \n\n"), "utf-8"),
        (format_csv([["", *row, ""] for row in ROWS]), "utf-8"),
        (format_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]), "utf-8"),
        (format_csv().replace("NA,", "NA"), "utf-8"),
        ('zip, city, price\n60608, Cicago, "1,5"\n00901, München, €\n10005, NA, \n', "utf-8"),
    ],
)
def test_copy_changes_only_edited_field(read_content, read_cells, make_edits, tmp_path, content, encoding):
    source = read_content(content.encode(encoding))
    assert read_cells(source) == EXPECTED
    source.write_copy(tmp_path / "out", make_edits((0, 1, "Chicago")))
    assert (tmp_path / "out").read_bytes() == content.replace("Cicago", "Chicago").encode(encoding)


def test_copy_keeps_gzip_compression(read_content, make_edits, tmp_path):
    source = read_content(gzip.compress(format_csv().encode()), "in.csv.gz")
    source.write_copy(tmp_path / "out", make_edits())
    assert source.suffix == ".csv.gz"
    assert gzip.decompress((tmp_path / "out").read_bytes()) == format_csv().encode()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n", {"a": [], "b": []}),
        ("amount\n1,5\n2,25\n", {"amount": ["1,5", "2,25"]}),
        ("name\nSmith, Jo\nLee, Al\n", {"name": ["Smith, Jo", "Lee, Al"]}),
        ("a,a,,a_2\n1,2,3,4\n", {"a": ["1"], "a_3": ["2"], "column_3": ["3"], "a_2": ["4"]}),
        (",v\n0,x\n1,y\n", {"column_1": ["0", "1"], "v": ["x", "y"]}),
        ("a,b,,\n1,2,3,4\n", {"a": ["1"], "b": ["2"], "column_3": ["3"], "column_4": ["4"]}),
        ("Title\na,b\n1,2\n", {"a": ["1"], "b": ["2"]}),
        ('size,b\n12" pipe,"x\ny"\n', {"size": ['12" pipe'], "b": ["x\ny"]}),
        ("a,b\n,\n1,2\n", {"a": ["", "1"], "b": ["", "2"]}),
        ("€,b\nÃ©\x01,\ufffd\x85\n", {"€": ["Ã©\x01"], "b": ["\ufffd\x85"]}),
    ],
)
def test_irregular_headers_and_rows_are_parsed(read_content, read_cells, content, expected):
    assert read_cells(read_content(content)) == expected


def test_edits_are_quoted_and_short_rows_are_extended(read_content, make_edits, tmp_path):
    read_content('a,b,c\n"1",2\r\n').write_copy(tmp_path / "out", make_edits((0, 2, 'x,"y"'), (0, 0, "3")))
    assert (tmp_path / "out").read_bytes() == b'a,b,c\n"3",2,"x,""y"""\r\n'


def test_unencodable_text_is_not_storable(read_content, make_edits):
    source = read_content(format_csv().encode("cp1252"))
    assert source.get_storable_mask(make_edits((0, 1, "Zürich"), (1, 1, "Łódź"))).tolist() == [True, False]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('a,b\n1,2\n"3,4\n5,6\n', "in.csv", "line 3: a quote"),
        ('a,b,c\n"1,2,3\n' + "1,2,3\n" * 5 + '1",2,3\n', "in.csv", "line 2: a quote"),
        ('Title\n\na,b\n"x\ny",2\n3,4,5\n6,7\n8,9\n1,2\n', "in.csv", "line 6: the row has 3"),
        ("a,b,c\nr1,1,2,3\nr2,4,5,6\n", "in.csv", "line 2: the row has 4"),
        ("", "in.csv", "empty"),
        ("\ufeff\n \n", "in.csv", "empty"),
        (",,\n,,\n", "in.csv", "empty"),
        (bytes(range(256)), "in.csv", "binary"),
        (gzip.compress(b"a,b\n" * 99, mtime=0)[:-9], "in.csv.gz", "damaged"),
        ("PAR1 and no more", "in.parquet", "damaged"),
        ("PK and no more", "in.xlsx", "damaged"),
        ("<html><table>", "in.xls", "save it as .xlsx"),
        (b"\xd0\xcf\x11\xe0 and no more", "in.xls", "damaged"),
        ("PK\3\4 and no more", "in.zip", "damaged"),
        ('{"a": 1}\n\n{"a": \n', "in.jsonl", "line 3"),
        ("[1, 2]\n", "in.json", "holds no table"),
        ("{}\n", "in.jsonl", "no columns"),
        pytest.param("a," * MAX_COLUMNS + "a\n", "in.csv", "limit", id="wide"),
        pytest.param("a\n" + "x" * (MAX_CELL_LENGTH + 1), "in.csv", "limit", id="long"),
    ],
)
def test_invalid_file_raises_input_error(read_content, content, name, message):
    with pytest.raises(InputError, match=message):
        read_content(content, name)


def test_invalid_path_or_option_raises_input_error(read_content, tmp_path):
    path = read_content(format_csv(), "orders.csv").path
    for location, options, message in [
        (tmp_path / "order.csv", {}, "Did you mean 'orders.csv'"),
        (tmp_path, {}, "is a directory, and .*orders.csv is not Parquet"),
        (path, {"sheet": "A"}, "--sheet"),
        (path, {"table": "A"}, "--table"),
    ]:
        with pytest.raises(InputError, match=message):
            read_source(location, **options)


def test_wide_table_with_megabyte_cell_is_read(read_content):
    table = read_content(format_csv([[f"c{i}" for i in range(1000)], ["x" * 2**20, *range(999)]])).table
    assert (len(table.column_names), len(table.columns[0][0].as_py())) == (1000, 2**20)
