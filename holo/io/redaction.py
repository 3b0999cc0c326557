"""Redact passwords from text that is displayed or stored."""

import re

SECRET_KEY_REGEX = re.compile("pass|pwd|secret|token|key|credential|odbc_connect|dsn|conninfo", re.IGNORECASE)
# Accepts one slash after the scheme, because a Path drops the second.
_USERINFO_PASSWORD_REGEX = re.compile(r"(\w\w://?[^\s:/]*:).+(?=@)")
_QUERY_SECRET_REGEX = re.compile(
    rf"([?&][\w.-]*(?:{SECRET_KEY_REGEX.pattern})[\w.-]*=)[^&\s]+", re.IGNORECASE
)


def redact_passwords(text: str) -> str:
    """Replace the password and the secret query parameters of any URL in `text` with `***`."""
    return _QUERY_SECRET_REGEX.sub(r"\1***", _USERINFO_PASSWORD_REGEX.sub(r"\1***", text))
