"""Kinds of identifier whose validity can be tested: by syntax, by a numbering plan or by a check digit."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_EMAIL = re.compile(r"[^\s@,;]+@(?:[^\s@,;.]+\.)+[^\W\d_][\w-]+")
_URL = re.compile(r"(?i)(?:(?:https?|ftp)://|www\.)[^\s./]\S*|(?:[\w-]+\.)+[a-z]{2,}(?:[/?#]\S*)?")
_LIST_SEPARATOR = re.compile(r"\s*[|;]\s*|,\s+| [+/&] ")
_REMARK = re.compile(r" ?\([A-Za-z ]+\)")
_PHONE_REGIONS = ("US", "GB", "FR", "DE", "ES", "IT", "NL", "BR", "IN", "AU")


@dataclass(frozen=True)
class IdentifierKind:
    pattern: str  # RE2; a column is tested only if most of its values match
    is_valid: Callable[[str], bool]  # decides whether a column is of this kind
    is_possible: Callable[[str], bool] | None = None  # a weaker test, for single values of such a column
    has_check_digit: bool = False

    def accepts_text(self, text: str) -> bool:
        """Return whether `text` is a possible identifier or a list of them, remarks in brackets aside."""
        text = _REMARK.sub(";", text)
        is_possible = self.is_possible or self.is_valid
        return all(
            is_possible(item) or all(map(is_possible, item.split())) for item in _LIST_SEPARATOR.split(text)
        )


def _make_check_digit_kind(pattern: str, module_name: str) -> IdentifierKind:
    def is_valid(text: str) -> bool:
        from stdnum import ean, iban, isbn, isin, issn, luhn

        modules = {"ean": ean, "iban": iban, "isbn": isbn, "isin": isin, "issn": issn, "luhn": luhn}
        return modules[module_name].is_valid(text.replace(" ", ""))

    return IdentifierKind(pattern, is_valid, has_check_digit=True)


def _make_phone_kind(region: str) -> IdentifierKind:
    def make_test(function_name: str) -> Callable[[str], bool]:
        def test_number(text: str) -> bool:
            import phonenumbers

            try:
                return getattr(phonenumbers, function_name)(phonenumbers.parse(text, region))
            except phonenumbers.NumberParseException:
                return False

        return test_number

    pattern = r"\+\d[\d ()./-]{7,20}|\(?\d{2,5}\)?[ .-]+\d{2,4}[ .-][\d .-]{4,12}"
    return IdentifierKind(pattern, make_test("is_valid_number"), make_test("is_possible_number"))


# Model files store these keys.
IDENTIFIER_KINDS: dict[str, IdentifierKind] = {
    "email address": IdentifierKind(r"\S+@\S+", lambda text: bool(_EMAIL.fullmatch(text))),
    "URL": IdentifierKind(r"(?i:https?://|www\.).*", lambda text: bool(_URL.fullmatch(text))),
    "IBAN": _make_check_digit_kind(r"[A-Za-z]{2}\d\d[\w ]{11,38}", "iban"),
    "ISIN": _make_check_digit_kind(r"[A-Za-z]{2}\w{9}\d", "isin"),
    "ISBN": _make_check_digit_kind(r"(?:\d-?){9}[\dXx]|(?:\d-?){13}", "isbn"),
    "ISSN": _make_check_digit_kind(r"\d{4}-\d{3}[\dXx]", "issn"),
    "barcode": _make_check_digit_kind(r"\d{8}|\d{12,14}", "ean"),
    "card number": _make_check_digit_kind(r"(?:\d ?){15,16}", "luhn"),
    **{f"phone number ({region})": _make_phone_kind(region) for region in _PHONE_REGIONS},
}
