"""Seeded generators of synthetic tables with ground truth: orders with errors, people with duplicates."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from holo.io.output_directory import stage_outputs

# Errors injected into orders.
_TYPO_COLUMNS = ("customer", "city", "product", "category", "status")
_BLANK_COLUMNS = ("customer", "city", "state", "zip", "category", "unit_price")
_SUBSTITUTION_COLUMNS = ("customer_id", "city", "state", "zip", "sku", "category", "unit_price")
_UPPERCASE_COLUMNS = ("customer", "city")
_ORDER_ERROR_RATE = 0.012  # per error type and affected column
_STATE_NAMES = {"CA": "California", "TX": "Texas", "IL": "Illinois", "OH": "Ohio"}
_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30")

# Orders.
DEFAULT_ORDER_COUNT = 1000
_CITIES = pd.DataFrame(
    [
        line.split("|")
        for line in """Chicago|IL|606,Boston|MA|021,Denver|CO|802,Seattle|WA|981,Austin|TX|787,Houston|TX|770,
        Portland|OR|972,Portland|ME|041,Atlanta|GA|303,Phoenix|AZ|850,Madison|WI|537,Columbus|OH|432,
        Nashville|TN|372,Sacramento|CA|958,San Diego|CA|921,Pittsburgh|PA|152,Richmond|VA|232,
        Minneapolis|MN|554,Albany|NY|122,Newark|NJ|071""".replace("\n        ", "").split(",")
    ],
    columns=["city", "state", "area"],
)
_PRODUCTS = {
    "Paper": {
        "Copy paper, 500 sheets": 6.49,
        "Legal pad": 2.95,
        "Sticky notes": 4.25,
        "Envelopes, box": 11.8,
    },
    "Writing": {
        "Gel pen, blue": 1.75,
        "Whiteboard marker": 2.4,
        "Highlighter set": 5.6,
        "Pencils, dozen": 3.15,
    },
    "Furniture": {"Task chair": 189.0, "Standing desk": 449.0, "Filing cabinet": 156.5, "Bookcase": 119.0},
    "Technology": {"Wireless mouse": 24.9, "Keyboard": 49.0, "Monitor arm": 79.95, "Laser toner": 64.3},
    "Breakroom": {"Ground coffee": 13.2, "Paper cups": 7.85, "Green tea": 5.1, "Hand soap": 3.9},
}
_NAME_PREFIXES = (
    "Ash Birch Clear Copper East Elm Fair Glen Green High Iron Lake Maple North Oak Red Silver Stone"
)
_NAME_SUFFIXES = "bank bridge brook crest dale field ford gate haven hill mont point ridge view water wood"
_INDUSTRIES = (
    "Dental,Logistics,Law Group,Bakery,Architects,Insurance,Academy,Labs,Realty,Motors,Clinic,Printing"
)
_NOTES = ["Leave at reception", "Call before delivery", "Use the loading dock", "Invoice separately"]
_ORDERS_PER_CUSTOMER = 14  # mean
_DUPLICATE_ORDER_RATE = 0.02  # fraction of rows that repeat the preceding order
_NOTE_RATE = 0.12  # fraction of orders with a note

# People. A syllable of a generated name is an onset followed by a rhyme.
_ONSETS = "b br c ch d f g gr h j k l m n p r s sh st t v w z"
_RHYMES = "a al an ar e el en er i il in is o ol on or u un"
_STREET_TYPES = ["Street", "Road", "Avenue", "Lane"]
_SHARED_HOUSEHOLD_RATE = 0.15  # fraction of people with another person's surname, address and phone
_PERSON_TYPO_RATE = 0.1  # per cell of a duplicate record
_PERSON_BLANK_RATE = 0.08  # per cell of a duplicate record
_ADDRESS_CHANGE_RATE = 0.15  # fraction of duplicate records with a different address


@dataclass(frozen=True)
class OrdersDataset:
    """A table of orders with injected errors (`dirty`) and its ground truth."""

    dirty: pd.DataFrame
    clean: pd.DataFrame
    clusters: pd.DataFrame  # rows that record the same order share a cluster


def make_orders(rows: int = DEFAULT_ORDER_COUNT, seed: int = 0) -> OrdersDataset:
    """Generate `rows` orders of an office supplier."""
    rng = np.random.default_rng(seed)
    orders = _generate_orders(rows, rng)
    # A duplicate repeats the preceding order under a new order_id.
    is_duplicate = (rng.random(rows) < _DUPLICATE_ORDER_RATE) & (np.arange(rows) > 0)
    original_rows = np.maximum.accumulate(np.where(is_duplicate, 0, np.arange(rows)))
    clean = orders.iloc[original_rows].reset_index(drop=True)
    clean.insert(0, "order_id", "SO-" + _format_integers(np.arange(rows) + 10001))
    return OrdersDataset(
        inject_errors(clean, rng), clean, pd.DataFrame({"row": np.arange(rows), "cluster": original_rows})
    )


def write_orders(output_directory: Path, rows: int = DEFAULT_ORDER_COUNT, seed: int = 0) -> None:
    """Write dirty.csv, with `inject_variants` too, clean.csv and clusters.csv to `output_directory`."""
    dataset = make_orders(rows, seed)
    dataset = replace(
        dataset, dirty=inject_variants(dataset.dirty, dataset.clean, np.random.default_rng([seed, 1]))
    )
    with stage_outputs(output_directory, []) as staging:
        for name in ("dirty", "clean", "clusters"):
            getattr(dataset, name).to_csv(staging / f"{name}.csv", index=False, lineterminator="\n")


def make_people(rows: int, seed: int = 0, duplicate_fraction: float = 0.3) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of `rows` person records and the person id of each row.

    `duplicate_fraction` is the fraction of rows that are noisy copies of another row.
    """
    rng = np.random.default_rng(seed)
    person_count = max(rows - round(rows * duplicate_fraction), 1)
    households = _generate_households(person_count, rng)
    household_indices = np.maximum.accumulate(
        np.where(rng.random(person_count) < _SHARED_HOUSEHOLD_RATE, 0, np.arange(person_count))
    )
    people = households.iloc[household_indices].reset_index(drop=True)
    people.insert(0, "first_name", _sample_names(person_count, 1500, 2, rng))
    people.insert(
        2,
        "born",
        (np.datetime64("1940-01-01") + rng.integers(24_000, size=person_count).astype("m8[D]")).astype(str),
    )

    duplicated_people = rng.integers(person_count, size=rows - person_count)
    duplicates = people.iloc[duplicated_people].reset_index(drop=True)
    has_moved, address_columns = (
        rng.random(len(duplicates)) < _ADDRESS_CHANGE_RATE,
        ["address", "town", "postcode"],
    )
    duplicates.loc[has_moved, address_columns] = households[address_columns].to_numpy()[
        rng.integers(person_count, size=has_moved.sum())
    ]
    for name in duplicates:
        uniform = rng.random(len(duplicates))
        if (is_corrupted := uniform < _PERSON_TYPO_RATE).any():
            duplicates.loc[is_corrupted, name] = inject_typos(
                duplicates.loc[is_corrupted, name].to_numpy(object), rng
            )
        duplicates.loc[uniform > 1 - _PERSON_BLANK_RATE, name] = ""
    order = rng.permutation(rows)
    table = pd.concat([people, duplicates]).iloc[order].reset_index(drop=True)
    return table, np.concatenate([np.arange(person_count), duplicated_people])[order]


def inject_errors(clean: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return a copy of the orders in `clean` with substitutions, uppercasing, typos and blanks."""
    dirty = clean.copy()
    for columns, corrupt in (
        (_SUBSTITUTION_COLUMNS, lambda cells, column: rng.choice(column.to_numpy(object), len(cells))),
        (_UPPERCASE_COLUMNS, lambda cells, column: cells.str.upper()),
        (_TYPO_COLUMNS, lambda cells, column: inject_typos(cells.to_numpy(object), rng)),
        (_BLANK_COLUMNS, lambda cells, column: ""),
    ):
        for name in columns:
            is_corrupted = rng.random(len(clean)) < _ORDER_ERROR_RATE
            if is_corrupted.any():
                dirty.loc[is_corrupted, name] = corrupt(clean.loc[is_corrupted, name], clean[name])
    return dirty


def inject_variants(dirty: pd.DataFrame, clean: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return a copy of `dirty` with the errors of typing and spreadsheets, in cells that had none."""
    dirty = dirty.copy()
    for name, rate, corrupt in (
        ("state", 0.15, lambda cells: cells.replace(_STATE_NAMES)),
        ("zip", 0.15, lambda cells: cells.str.lstrip("0")),
        ("product", 0.02, lambda cells: cells + " "),
        ("customer", 0.01, lambda cells: cells + " Inc."),
        ("ordered_on", 0.015, lambda cells: pd.to_datetime(cells).dt.strftime("%d %b %Y")),
        ("ordered_on", 0.005, lambda cells: (pd.to_datetime(cells) - _SPREADSHEET_EPOCH).dt.days.astype(str)),
        ("quantity", 0.004, lambda cells: "999"),
    ):
        is_corrupted = (rng.random(len(clean)) < rate) & (dirty[name] == clean[name])
        dirty.loc[is_corrupted, name] = corrupt(clean.loc[is_corrupted, name])
    return dirty


def inject_typos(texts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply one edit to each text: deletion (0), duplication (1), transposition (2) or replacement (3)."""
    strings = texts.astype(str)
    lengths, width = np.char.str_len(strings), strings.itemsize // 4
    code_points = np.pad(strings.view(np.uint32).reshape(-1, width), ((0, 0), (0, 2)))
    edit_positions, edit_types = (
        rng.integers(np.maximum(lengths - 1, 1))[:, None],
        rng.integers(4, size=(len(texts), 1)),
    )
    edit_types[lengths < 2] = 3
    positions = np.arange(width + 1)
    shifts = [
        positions >= edit_positions,
        -1 * (positions > edit_positions),
        1 * (positions == edit_positions) - (positions == edit_positions + 1),
    ]
    code_points = np.take_along_axis(
        code_points, positions + np.select([edit_types == edit_type for edit_type in range(3)], shifts), 1
    )
    code_points = np.where(
        (edit_types == 3) & (positions == edit_positions),
        rng.integers(ord("a"), ord("z") + 1, size=edit_types.shape),
        code_points,
    )
    return code_points.astype(np.uint32).view(f"U{width + 1}")[:, 0].astype(object)


def _generate_orders(row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    customers = _generate_customers(max(row_count // _ORDERS_PER_CUSTOMER, 3), rng)
    customer_weights = rng.gamma(2, size=len(customers))
    order_customers = customers.iloc[
        rng.choice(len(customers), row_count, p=customer_weights / customer_weights.sum())
    ].reset_index(drop=True)
    catalogue = pd.DataFrame(
        [
            (f"{category[:3].upper()}-{110 + 35 * index}", product, category, price)
            for category, products in _PRODUCTS.items()
            for index, (product, price) in enumerate(products.items())
        ],
        columns=["sku", "product", "category", "unit_price"],
    )
    order_products = catalogue.iloc[rng.integers(len(catalogue), size=row_count)].reset_index(drop=True)
    order_dates = np.datetime64("2025-01-02") + np.sort(rng.integers(365, size=row_count)).astype("m8[D]")
    status = rng.choice(["delivered", "shipped", "open", "cancelled"], row_count, p=[0.62, 0.18, 0.16, 0.04])
    shipping_dates = (order_dates + rng.integers(1, 6, size=row_count).astype("m8[D]")).astype(str)
    cents = (order_products["unit_price"] * 100).round().astype(int).to_numpy()
    return pd.concat(
        [pd.DataFrame({"ordered_on": order_dates.astype(str)}), order_customers, order_products], axis=1
    ).assign(
        unit_price=_format_integers(cents // 100) + "." + _format_integers(cents % 100, 2),
        quantity=_format_integers(rng.geometric(0.25, row_count)),
        status=status,
        shipped_on=np.where(np.isin(status, ["delivered", "shipped"]), shipping_dates, ""),
        note=np.where(rng.random(row_count) < _NOTE_RATE, rng.choice(_NOTES, row_count), ""),
    )


def _generate_customers(count: int, rng: np.random.Generator) -> pd.DataFrame:
    parts = [_NAME_PREFIXES.split(), _NAME_SUFFIXES.split(), _INDUSTRIES.split(",")]
    sizes = [len(part) for part in parts]
    name_count = int(np.prod(sizes))
    branch, name_indices = np.divmod(rng.choice(max(count, name_count), count, replace=False), name_count)
    prefix, suffix, industry = (
        pd.Series(np.take(part, indices))
        for part, indices in zip(parts, np.unravel_index(name_indices, sizes), strict=True)
    )
    cities = _CITIES.iloc[rng.integers(len(_CITIES), size=count)].reset_index(drop=True)
    return pd.DataFrame(
        {
            "customer_id": "C" + _format_integers(rng.choice(20 * count + 9000, count, replace=False) + 1000),
            "customer": prefix
            + suffix
            + " "
            + industry
            + (" #" + _format_integers(branch + 1)).where(branch > 0, ""),
            "city": cities["city"],
            "state": cities["state"],
            "zip": cities["area"] + _format_integers(rng.integers(1, 40, size=count), 2),
        }
    )


def _format_integers(numbers: np.ndarray, width: int = 0) -> pd.Series:
    return pd.Series(numbers).astype(str).str.zfill(width)


def _generate_households(count: int, rng: np.random.Generator) -> pd.DataFrame:
    town_count = max(count // 200, 10)
    town_indices = sample_zipf_indices(count, town_count, rng)
    street = _sample_names(count, max(count // 10, 50), 2, rng) + " " + rng.choice(_STREET_TYPES, count)
    return pd.DataFrame(
        {
            "surname": _sample_names(count, max(count // 3, 2000), 3, rng),
            "address": _sample_integer_strings(1, 200, count, rng) + " " + street,
            "town": generate_words(town_count, 3, rng)[town_indices],
            "postcode": (10_000 + 17 * town_indices + rng.integers(8, size=count)).astype(str),
            "phone": _sample_integer_strings(200, 990, count, rng)
            + "-555-"
            + _sample_integer_strings(1000, 10_000, count, rng),
        }
    )


def _sample_names(
    count: int, distinct_count: int, syllable_count: int, rng: np.random.Generator
) -> pd.Series:
    return pd.Series(
        generate_words(distinct_count, syllable_count, rng)[sample_zipf_indices(count, distinct_count, rng)]
    )


def generate_words(count: int, syllable_count: int, rng: np.random.Generator) -> np.ndarray:
    parts = [rng.choice(inventory.split(), count) for inventory in (_ONSETS, _RHYMES) * syllable_count]
    return np.char.capitalize(np.sum(np.array(parts, object), axis=0).astype(str))


def sample_zipf_indices(count: int, distinct_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` indices below `distinct_count` with Zipf-like frequencies, as real names have."""
    weights = 1 / (np.arange(distinct_count) + 10)
    return rng.choice(distinct_count, count, p=weights / weights.sum())


def _sample_integer_strings(low: int, high: int, count: int, rng: np.random.Generator) -> pd.Series:
    return pd.Series(rng.integers(low, high, size=count)).astype(str)
