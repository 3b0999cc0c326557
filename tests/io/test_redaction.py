import pytest

from holo.io.redaction import redact_passwords


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:{}@host:5432/shop",
        "postgresql://me@server:{}@host/shop",
        "The file postgresql:/me:{}@host/shop does not exist",
    ],
)
@pytest.mark.parametrize("password", ["hunter2", "two words", "a@b:c/d"])
def test_url_password_is_redacted(text, password):
    assert redact_passwords(text.format(password)) == text.format("***")


@pytest.mark.parametrize("text", ["postgresql://me@host:5432/shop", "http://localhost:5000", "C:/a/b@c.csv"])
def test_text_without_password_is_unchanged(text):
    assert redact_passwords(text) == text
