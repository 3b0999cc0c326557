"""Infer the date and time format of a column, and convert its texts to and from days since 1970-01-01."""

import re
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.table.strings import (
    SPACE_CHARACTERS,
    SPACE_PATTERN,
    RegexGroups,
    extract_groups,
    find_most_common,
    get_string_lengths,
    match_pattern,
    parse_floats,
    scatter_by_mask,
)

MONTH_NAMES_BY_LANGUAGE = (
    "January February March April May June July August September October November December",
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
    "januari februari maart april mei juni juli augustus september oktober november december",
)
# For each language, the month number by lower-case name and by abbreviation of 3 or 4 letters.
_MONTH_NUMBERS_BY_LANGUAGE = {
    names: {
        name[:length]: month for month, name in enumerate(names.lower().split(), 1) for length in (3, 4, None)
    }
    for names in MONTH_NAMES_BY_LANGUAGE
}
MONTH_NUMBERS = {
    name: month
    for month_numbers in _MONTH_NUMBERS_BY_LANGUAGE.values()
    for name, month in month_numbers.items()
}
DATE_SEPARATOR_PATTERN = f"(?:[-/.,{SPACE_CHARACTERS}]{{1,2}}| de )"
MONTH_NAME_PATTERN = "[A-Za-zÀ-ÿ]+"
DATE_PATTERN = (
    r"(?P<weekday>(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?)"
    rf"(?P<first>\d{{1,4}}|{MONTH_NAME_PATTERN})(?:st|nd|rd|th)?(?P<separator1>{DATE_SEPARATOR_PATTERN})"
    rf"(?P<second>\d{{1,4}}|{MONTH_NAME_PATTERN})(?:st|nd|rd|th)?"
    rf"(?:(?P<separator2>{DATE_SEPARATOR_PATTERN})(?P<third>\d{{1,4}}))?"
)
TIME_PATTERN = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?P<fraction>\.\d{1,9})?)?"
    rf"(?P<meridiem>{SPACE_PATTERN}?[AaPp]\.?[Mm]\.?)?(?P<zone> ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?"
)
DATETIME_PATTERN = rf"(?:{DATE_PATTERN}(?P<time_separator>T|,?{SPACE_PATTERN}+|$))?(?:{TIME_PATTERN})?"
DATE_GROUP_NAMES = ("first", "second", "third")
EPOCH = datetime(1970, 1, 1)
SECONDS_PER_DAY = 86_400
SERIAL_NUMBER_OF_EPOCH = 25_569  # Excel's number for 1970-01-01
DEFAULT_FIRST_YEAR = 1969  # of the century for two-digit years; as in strptime, 68 is 2068
FUTURE_YEAR_COST = 5  # of a date that lies one year ahead; one year ago, or of span, costs 1
MIN_ORDER_EVIDENCE_FRACTION = 0.02  # a day-month order that fewer dates require may be due to typos
MIN_ORDER_EVIDENCE_RATIO = 3  # factor by which the dates that require one order must outnumber the opposite
MIN_YEAR_FIRST_RATIO = 1.25  # factor by which `ymd` must parse more dates than `mdy` and `dmy` together
MIN_MONTH_ONLY_YEAR, MAX_MONTH_ONLY_YEAR = 1800, 2199  # valid years of a date with no day, such as 2021-03


def parse_month_names(words: pa.Array) -> np.ndarray:
    """Return 1 to 12 for each month name or abbreviation, and NaN for any other word."""
    indices = pc.index_in(pc.utf8_lower(words), pa.array(MONTH_NUMBERS, words.type))
    return pa.array(MONTH_NUMBERS.values(), pa.float64()).take(indices).to_numpy(zero_copy_only=False)


def infer_month_names(words: pa.Array) -> str:
    """Return the twelve month names in the language, case and length of `words`, joined by spaces."""
    distinct_words = set(pc.utf8_lower(words).unique().to_pylist())
    names = max(
        MONTH_NAMES_BY_LANGUAGE,
        key=lambda language: len(distinct_words & _MONTH_NUMBERS_BY_LANGUAGE[language].keys()),
    )
    names = names.upper() if find_most_common(words).isupper() else names
    name_length = 3 if np.median(get_string_lengths(words)) <= 3 else None
    month_numbers = parse_month_names(words)
    return " ".join(
        find_most_common(words.filter(month_numbers == month), name[:name_length])
        for month, name in enumerate(names.split(), 1)
    )


@dataclass(frozen=True, kw_only=True)
class DateFormat:
    date_format: str = "%Y-%m-%d"  # as for strftime; %-d has no padding and %3f has three digits
    date_order: str = "mdy"  # of dates such as 01/02/03
    is_format_explicit: bool = False  # the user gave `date_format`
    is_order_ambiguous: bool = False  # the column does not determine the order of day and month
    month_names: str = MONTH_NAMES_BY_LANGUAGE[0]  # twelve names, separated by spaces
    meridiem: str = "AM"  # the text of %p before noon, with any leading space
    time_zone: str = ""  # the text of %z
    first_year: int = DEFAULT_FIRST_YEAR  # a two-digit year is this one or one of the next 99

    def parse_dates(self, texts: pa.Array) -> np.ndarray:
        """Return days since `EPOCH`, or NaN. An explicit `date_format` takes precedence where it matches."""
        is_match, groups = extract_groups(texts, DATETIME_PATTERN)
        days = scatter_by_mask(_parse_datetimes(groups, self.date_order, self.first_year), is_match)
        if not self.is_format_explicit:
            return days
        explicit_days = _parse_with_format(texts, self.date_format, self.first_year)
        return np.where(np.isnan(explicit_days), days, explicit_days)

    def format_date(self, days: float) -> str:
        """Format `days` since `EPOCH`. Return the empty text if the date is out of range."""
        fraction_directive = re.search(r"%(\d?)f", self.date_format)
        seconds = round(
            float(days) * SECONDS_PER_DAY + _parse_utc_offset(self.time_zone),
            min(int(fraction_directive[1] or 6), 6) if fraction_directive else 0,
        )
        try:
            timestamp = EPOCH + timedelta(seconds=seconds)
        except OverflowError:
            return ""
        return re.sub(
            r"%([-\d]?)(.)",
            lambda directive: self._format_directive(timestamp, *directive.groups()),
            self.date_format,
        )

    def _format_directive(self, timestamp: datetime, flag: str, letter: str) -> str:
        if letter == "B":
            return self.month_names.split()[timestamp.month - 1]
        if letter == "p":
            return (
                self.meridiem.translate(str.maketrans("Aa", "Pp")) if timestamp.hour > 11 else self.meridiem
            )
        if letter == "z":
            return self.time_zone or "+0000"
        if letter == "f":
            return f"{timestamp.microsecond:06}000"[: int(flag or 6)]
        text = f"{timestamp.year:04}" if letter == "Y" else timestamp.strftime(f"%{letter}")
        return text.removeprefix("0") if flag else text


def parse_date_format(date_format: str) -> DateFormat:
    """Validate a user's strftime format and derive its date order."""
    letters = re.findall("%([dmbByY])", date_format)
    try:
        _parse_with_format(pa.array(["1"]), date_format)
        is_valid = "%" in date_format
    except (ValueError, re.error):
        is_valid = False
    if not is_valid:
        raise InputError(f"{date_format!r} is not a date format. Write it as for strftime, such as %d/%m/%Y.")
    order = "".join(letters).lower().replace("b", "m")
    order = order if order in ("dmy", "ymd") else "mdy"
    return DateFormat(date_format=date_format, date_order=order, is_format_explicit=True)


def infer_date_format(cells: pa.Array) -> DateFormat:
    """Infer the most common format of `cells`. It includes a time if at least half of them have one."""
    _, groups = extract_groups(cells, DATETIME_PATTERN)
    order, is_ambiguous = _infer_date_order(groups)
    groups = _filter_groups(groups, np.isfinite(_parse_datetimes(groups, order)))
    if not len(groups["first"]):
        return DateFormat()
    date_format, month_names = _infer_date_directives(groups, order)
    groups_with_time = _filter_groups(groups, get_string_lengths(groups["hour"]) > 0)
    if date_format and 2 * len(groups_with_time["hour"]) < len(groups["hour"]):
        return DateFormat(
            date_format=date_format,
            date_order=order,
            is_order_ambiguous=is_ambiguous,
            month_names=month_names,
        )
    time_separator = date_format and find_most_common(groups_with_time["time_separator"])
    return DateFormat(
        date_format=date_format + time_separator + _infer_time_directives(groups_with_time),
        date_order=order,
        is_order_ambiguous=is_ambiguous and bool(date_format),
        month_names=month_names,
        meridiem=find_most_common(groups_with_time["meridiem"]).translate(str.maketrans("Pp", "Aa")),
        time_zone=find_most_common(groups_with_time["zone"]),
    )


def infer_first_year(cells: pa.Array, date_format: DateFormat) -> int:
    """Return the first year of the century that best fits the two-digit years in `cells`.

    It keeps the column's dates together and near the present, and favours the past. Of the centuries that
    give `cells` the same years, the middle one is chosen, so that a new date lies nearest to the known ones.
    """
    current_year = date.today().year
    days = [replace(date_format, first_year=year).parse_dates(cells) for year in (1900, 2000)]
    is_date = np.isfinite(days[0]) & np.isfinite(days[1])
    if not re.search("%[yY]", date_format.date_format) or not is_date.any():
        return DEFAULT_FIRST_YEAR
    years = (
        np.floor(days[0][is_date]).astype(np.int64).astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970
    )
    first_years = np.arange(current_year - 150, current_year + 1)[:, None]  # [centuries, 1]
    if (is_two_digit := (days[0] != days[1])[is_date]).any():
        ages = current_year - np.where(is_two_digit, _expand_years(years, first_years), years)
        costs = np.maximum(ages, -FUTURE_YEAR_COST * ages).mean(1) + np.ptp(ages.clip(-100, 150), axis=1)
        return int(np.median(first_years[costs == costs.min()]))
    return int(np.clip(np.median(years) - 50, 1, 9900))


def _expand_years(years: np.ndarray, first_year: int | np.ndarray) -> np.ndarray:
    """Return the years from `first_year` on that have the last two digits of `years`."""
    return first_year + (years - first_year) % 100


def _parse_with_format(texts: pa.Array, date_format: str, first_year: int = DEFAULT_FIRST_YEAR) -> np.ndarray:
    """Parse to days since `EPOCH`, or to a fraction of a day if `date_format` has no date directive."""
    trimmed = pc.utf8_trim_whitespace(texts).to_numpy(zero_copy_only=False)
    timestamps = pd.to_datetime(trimmed, format=date_format, errors="coerce", utc=True).tz_localize(None)
    instants = timestamps.to_numpy("M8[us]")
    if "%y" in date_format:
        years, months = timestamps.year.fillna(0).to_numpy(np.int64), instants.astype("M8[M]")
        instants = (
            months + (12 * (_expand_years(years, first_year) - years)).astype("m8[M]") + (instants - months)
        )
    days = (instants - np.datetime64(EPOCH)) / np.timedelta64(1, "D")
    return days if re.search("%[YyjdmbBcx]", date_format) else days % 1


def _filter_groups(groups: RegexGroups, mask: np.ndarray) -> RegexGroups:
    return {name: group.filter(mask) for name, group in groups.items()}


def _parse_floats_or_zero(group: pa.Array) -> np.ndarray:
    return np.nan_to_num(parse_floats(group, get_string_lengths(group) > 0))


def _parse_utc_offset(zone: str) -> int:
    """Return the seconds by which a zone such as `+03:00` is ahead of UTC."""
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (int(digits[:2]) * 3600 + int(digits[2:]) * 60) * (-1 if "-" in zone else 1)


def _parse_datetimes(groups: RegexGroups, order: str, first_year: int = DEFAULT_FIRST_YEAR) -> np.ndarray:
    """Convert the groups of `DATETIME_PATTERN` to fractional days since `EPOCH`, or NaN if invalid."""
    has_date, has_time = get_string_lengths(groups["first"]) > 0, get_string_lengths(groups["hour"]) > 0
    days = np.where(has_date, _parse_days(groups, order, first_year), 0) if has_date.any() else 0
    seconds = _parse_times(groups) if has_time.any() else 0
    return np.where(has_date | has_time, (days * SECONDS_PER_DAY + seconds) / SECONDS_PER_DAY, np.nan)


def _parse_times(groups: RegexGroups) -> np.ndarray:
    """Convert the time groups to seconds since midnight in UTC, or NaN if invalid."""
    hour, minute, second, fraction = (
        _parse_floats_or_zero(groups[name]) for name in ("hour", "minute", "seconds", "fraction")
    )
    is_twelve_hour = get_string_lengths(groups["meridiem"]) > 0
    is_valid = (hour <= np.where(is_twelve_hour, 12, 23)) & (minute < 60) & (second <= 60)
    hour = np.where(is_twelve_hour, hour % 12 + 12 * match_pattern(groups["meridiem"], ".?[Pp].*"), hour)
    zones = groups["zone"].dictionary_encode()
    zone_offsets = np.array([_parse_utc_offset(zone) for zone in zones.dictionary.to_pylist()])
    offsets = zone_offsets[zones.indices.to_numpy()]
    return np.where(is_valid, hour * 3600 + minute * 60 + second + fraction - offsets, np.nan)


def _infer_field_orders(groups: RegexGroups, order: str) -> np.ndarray:
    """Return the field order of each date, such as `dmy`, or the empty text if it is not a date.

    `order` applies to the dates whose own text does not determine it.
    """
    first_length, second_length, third_length = (
        get_string_lengths(groups[field]) for field in DATE_GROUP_NAMES
    )
    is_name = [match_pattern(groups[field], MONTH_NAME_PATTERN) for field in DATE_GROUP_NAMES[:2]]
    is_year_first, has_two_fields = (first_length == 4) & ~is_name[0], third_length == 0
    has_equal_separators = pc.equal(groups["separator1"], groups["separator2"]).to_numpy(zero_copy_only=False)
    # 1.2.10 is a version and 1, 2, 10 is a list.
    is_full_length = (third_length == 4) | is_year_first | (first_length + second_length == 4)
    has_date_separator = match_pattern(groups["separator1"], "[-/]") | (
        match_pattern(groups["separator1"], r"\. ?") & is_full_length
    )
    cases: list[tuple[np.ndarray, Any]] = [
        (is_name[0] & is_name[1], ""),
        (is_name[0], np.where(has_two_fields, "myd", "mdy")),
        (is_name[1], np.where(is_year_first, "ymd", "dmy")),
        (~has_date_separator, ""),
        (has_two_fields & is_year_first & (second_length == 2), "ymd"),
        (has_two_fields & (second_length == 4), "myd"),
        (has_two_fields | ~has_equal_separators, ""),
        (is_year_first, "ymd"),
    ]
    return np.select([condition for condition, _ in cases], [field_order for _, field_order in cases], order)


def _parse_days(groups: RegexGroups, order: str, first_year: int = DEFAULT_FIRST_YEAR) -> np.ndarray:
    """Convert the date groups to whole days since `EPOCH`, or NaN if invalid."""
    field_orders = _infer_field_orders(groups, order)
    values = np.stack([_parse_date_field(groups[field]) for field in DATE_GROUP_NAMES])
    lengths = np.stack([get_string_lengths(groups[field]) for field in DATE_GROUP_NAMES])
    has_two_fields, date_indices = lengths[2] == 0, np.arange(len(field_orders))
    values[2, has_two_fields] = 1  # a date with no day is the first of its month
    year, month, day = (values[np.strings.find(field_orders, role), date_indices] for role in "ymd")
    year_length = lengths[np.strings.find(field_orders, "y"), date_indices]
    is_valid = (field_orders != "") & (month >= 1) & (month <= 12) & (day >= 1)
    is_valid &= np.where(
        has_two_fields,
        (year >= MIN_MONTH_ONLY_YEAR) & (year <= MAX_MONTH_ONLY_YEAR),
        (year_length == 2) | (year_length == 4) & (year >= 1),
    )
    year = np.where(year_length == 2, _expand_years(year, first_year), year)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64).astype("M8[M]")
    month_start, month_end = (
        boundary.astype("M8[D]").astype(np.int64) for boundary in (months, months + np.timedelta64(1, "M"))
    )
    return np.where(is_valid & (day <= month_end - month_start), month_start + day - 1, np.nan)


def _parse_date_field(group: pa.Array) -> np.ndarray:
    is_numeric = match_pattern(group, r"\d+")
    return (
        parse_floats(group, is_numeric)
        if is_numeric.all()
        else np.fmax(parse_floats(group, is_numeric), parse_month_names(group))
    )


def _infer_date_order(groups: RegexGroups) -> tuple[str, bool]:
    """Return the most likely order of day, month and year, and whether it is ambiguous."""
    groups = _filter_groups(
        groups, match_pattern(groups["first"], r"\d\d?") & match_pattern(groups["second"], r"\d\d?")
    )
    if not len(groups["first"]):
        return "mdy", False
    days = {order: _parse_days(groups, order) for order in ("mdy", "dmy", "ymd")}
    is_valid = {order: np.isfinite(parsed_days) for order, parsed_days in days.items()}
    month_first_count = (is_valid["mdy"] & ~is_valid["dmy"]).sum()
    day_first_count = (is_valid["dmy"] & ~is_valid["mdy"]).sum()
    min_count = MIN_ORDER_EVIDENCE_FRACTION * len(groups["first"])
    if is_valid["ymd"].mean() > MIN_YEAR_FIRST_RATIO * (is_valid["mdy"] | is_valid["dmy"]).mean():
        return "ymd", False
    minority_count, majority_count = sorted((month_first_count, day_first_count))
    if majority_count > max(min_count, MIN_ORDER_EVIDENCE_RATIO * minority_count):
        return "mdy" if month_first_count > day_first_count else "dmy", False
    separator = find_most_common(groups["separator1"])
    if separator.startswith("."):  # no locale that separates with dots puts the month first
        return "dmy", False
    is_month_first = month_first_count > day_first_count or (
        month_first_count == day_first_count and separator == "/"
    )
    return "mdy" if is_month_first else "dmy", bool((np.abs(days["mdy"] - days["dmy"]) > 0).any())


def _infer_padding_flag(group: pa.Array, default: str = "") -> str:
    """Return the strftime flag `-` if most numbers below 10 lack a leading zero, and `default` on a tie."""
    unpadded_count, padded_count = match_pattern(group, r"\d").sum(), match_pattern(group, r"0\d").sum()
    return default if unpadded_count == padded_count else "-" * bool(unpadded_count > padded_count)


def _infer_date_directives(groups: RegexGroups, order: str) -> tuple[str, str]:
    """Return the strftime format of the most common date, or "" for times alone, and the month names."""
    if (get_string_lengths(groups["first"]) > 0).mean() < 0.5:
        return "", MONTH_NAMES_BY_LANGUAGE[0]
    field_orders = _infer_field_orders(groups, order)
    field_order = find_most_common(pa.array(field_orders[field_orders != ""]))
    groups = _filter_groups(groups, field_orders == field_order)
    groups_by_role = {role: groups[field] for role, field in zip(field_order, DATE_GROUP_NAMES, strict=True)}
    words = groups_by_role["m"].filter(match_pattern(groups_by_role["m"], MONTH_NAME_PATTERN))
    has_month_names = 2 * len(words) > len(groups_by_role["m"])
    month_flag = _infer_padding_flag(groups_by_role["m"], _infer_padding_flag(groups_by_role["d"]))
    day_flag = _infer_padding_flag(groups_by_role["d"], _infer_padding_flag(groups_by_role["m"]))
    directives = {
        "y": "%Y" if np.median(get_string_lengths(groups_by_role["y"])) > 2 else "%y",
        "m": "%B" if has_month_names else f"%{month_flag}m",
        "d": f"%{day_flag}d",
    }
    first, second, third = (directives[role] for role in field_order)
    weekday = re.sub(
        r"\w+", lambda name: "%A" if len(name[0]) > 4 else "%a", find_most_common(groups["weekday"])
    )
    first_separator, last_separator = (
        find_most_common(groups["separator1"]),
        find_most_common(groups["separator2"]),
    )
    date_format = weekday + first + first_separator + second + (last_separator and last_separator + third)
    return date_format, infer_month_names(words) if has_month_names else MONTH_NAMES_BY_LANGUAGE[0]


def _infer_time_directives(groups: RegexGroups) -> str:
    median_lengths = {
        name: np.median(get_string_lengths(groups[name]))
        for name in ("seconds", "fraction", "meridiem", "zone")
    }
    return (
        f"%{_infer_padding_flag(groups['hour'])}{'I' if median_lengths['meridiem'] else 'H'}:%M"
        + (":%S" if median_lengths["seconds"] else "")
        + (f".%{int(median_lengths['fraction']) - 1}f" if median_lengths["fraction"] >= 2 else "")
        + ("%p" if find_most_common(groups["meridiem"]) else "")
        + ("%z" if find_most_common(groups["zone"]) else "")
    )
