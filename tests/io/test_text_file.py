import pytest

from holo.errors import InputError
from holo.io import text_file
from holo.io.sources import read_source


def test_encoding_is_detected_from_non_ascii_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "ENCODING_SAMPLE_BYTES", 1 << 17)
    path, ascii_text = tmp_path / "in.csv", "a,b\n" + f"{'x' * 999},y\n" * 300
    path.write_bytes(f"{ascii_text}€,é\n".encode("cp1252"))
    assert read_source(path).table.columns[0][-1].as_py() == "€"
    path.write_bytes(ascii_text.replace("x", "東").encode() + "€,é\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 302: the text is not in utf-8"):
        read_source(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_encoding_sample_ends_on_character_boundary(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_file, "ENCODING_SAMPLE_BYTES", 1 << 16)
    (tmp_path / "in.csv").write_bytes(("\ufeffa,b\n" + "東京東,大阪\n" * 12_000).encode(encoding))
    assert read_source(tmp_path / "in.csv").table.columns[0].unique().to_pylist() == ["東京東"]
