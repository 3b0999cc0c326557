import warnings

import pytest

from holo.errors import InputError
from holo.io.read_options import InputWarning, use_read_options
from holo.io.sources import read_source
from holo.io.text_file import read_text_file


def write_cities(path, names, encoding):
    path.write_bytes(("name,city\n" + "".join(f"{name},Cicago\n" for name in names)).encode(encoding))
    return path


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp932", ["東京都", "ソフト開発", "カット", "表計算"]),
        ("euc_jp", ["東京都", "ソフト開発", "カット"]),
        ("gbk", ["北京市", "上海公司", "中国银行"]),
        ("big5", ["臺北市", "有限公司", "中華民國"]),
        ("cp949", ["서울특별시", "부산광역시"]),
        ("cp1251", ["Москва", "Санкт-Петербург", "Казань"]),
        ("cp1253", ["Αθήνα", "Θεσσαλονίκη"]),
        ("cp1250", ["Příbram", "České Budějovice", "Žďár nad Sázavou", "většina", "může"]),
        ("cp1252", ["München"]),
        ("cp1252", ["£5.00", "12 €", "© 2020"]),
        ("utf-16-le", ["München", "東京"]),
    ],
)
def test_encoding_is_detected_and_kept(tmp_path, read_cells, make_edits, encoding, names):
    path = write_cities(tmp_path / "in.csv", names, encoding)
    with warnings.catch_warnings(action="error"):
        source = read_source(path)
    assert read_cells(source)["name"] == names
    source.write_copy(tmp_path / "out", make_edits((0, 1, "Chicago")))
    expected = path.read_bytes().replace("Cicago".encode(encoding), "Chicago".encode(encoding), 1)
    assert (tmp_path / "out").read_bytes() == expected


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_uncertain_encoding_warns_and_protects_non_ascii_text(tmp_path, make_edits, name):
    text = "a,b\nGyőr,x\nplain,y\n" if name == "in.csv" else '{"a":"Győr"}\n{"a":"plain"}\n'
    (tmp_path / name).write_bytes(text.encode("cp1250"))
    edits = make_edits((0, 0, "Gyor"), (1, 0, "Zürich"), (1, 0, "Zurich"))
    with pytest.warns(InputWarning, match="--encoding"):
        assert read_source(tmp_path / name).get_storable_mask(edits).tolist() == [False, False, True]
    with use_read_options("windows-1250"):
        source = read_source(tmp_path / name)
    assert source.table.columns[0][0].as_py() == "Győr"
    assert source.get_storable_mask(edits).all()


def test_utf8_with_a_stray_byte_is_uncertain(tmp_path):
    (tmp_path / "in.csv").write_bytes("city\nMünchen\nZürich\n".encode() + "Köln\n".encode("cp1252"))
    with pytest.warns(InputWarning, match="may be utf-8"):
        read_source(tmp_path / "in.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1251"])
def test_encoding_option_does_not_apply_to_unicode_files(tmp_path, encoding):
    (tmp_path / "rules.txt").write_bytes("Жук\r\n".encode(encoding))
    with use_read_options("cp1251"):
        assert read_text_file(tmp_path / "rules.txt") == "Жук\r\n"


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "line 2: the text is not in utf-8"), ("hex", "not a text encoding"), ("x", "'x'")],
)
def test_wrong_encoding_option_raises(tmp_path, encoding, message):
    with pytest.raises(InputError, match=message), use_read_options(encoding):
        read_source(write_cities(tmp_path / "in.csv", ["München"], "cp1252"))


def test_copy_keeps_the_windows_bytes_of_shift_jis_characters(tmp_path, make_edits):
    path = write_cities(tmp_path / "in.csv", ["髙橋さん", "山﨑さん"], "cp932")
    path.write_bytes(content := path.read_bytes().replace(b"\xee\xe0", b"\xfb\xfc"))
    assert b"\xfb\xfc" in content
    read_source(path).write_copy(tmp_path / "out", make_edits((0, 1, "Chicago")))
    assert (tmp_path / "out").read_bytes() == content.replace(b"Cicago", b"Chicago", 1)
