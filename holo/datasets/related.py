"""Seeded generators with ground truth: histories that change over time, and sales with a foreign key."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_CITIES = np.array(
    ["Albany", "Atlanta", "Austin", "Boston", "Chicago", "Denver", "Houston", "Madison", "Newark", "Seattle"]
)
_ROWS_PER_CUSTOMER = 16  # mean
_ROWS_PER_PRODUCT = 40
_MOVE_RATE = 0.06  # per row of a customer
_PRICE_CHANGE_RATE = 0.06  # per row of a product
_LONG_GAP_RATE = 0.15  # fraction of an entity's time gaps that exceed the duration
_MEAN_GAP = 10  # days, if there is no duration
_CURRENCIES = {"France": "EUR", "Japan": "JPY", "Norway": "NOK", "Poland": "PLN", "Spain": "EUR"}
_MISTYPED_KEY_RATE = 0.02
_DELETED_CUSTOMER_RATE = 0.04


@dataclass(frozen=True)
class DirtyTable:
    dirty: pd.DataFrame
    clean: pd.DataFrame


def make_histories(rows: int, seed: int = 0, duration: int = 30, blip_rate: float = 0.02) -> DirtyTable:
    """Generate sales in which customers move and prices change, with one-row errors in `city` and `price`.

    A customer's city changes only between rows that are more than `duration` days apart. Prices, and cities
    if `duration` is 0, change at any time.
    """
    rng = np.random.default_rng(seed)
    customers = np.sort(rng.integers(max(rows // _ROWS_PER_CUSTOMER, 1), size=rows))
    is_long = rng.random(rows) < _LONG_GAP_RATE
    gaps = rng.geometric(1 / _MEAN_GAP, rows)
    is_move = rng.random(rows) < _MOVE_RATE
    if duration:
        gaps = np.where(
            is_long, rng.integers(duration + 1, 3 * duration, rows), rng.integers(duration + 1, size=rows)
        )
        is_move = is_long & (rng.random(rows) < _MOVE_RATE / _LONG_GAP_RATE)
    days = pd.Series(gaps).groupby(customers).cumsum() + rng.integers(100, size=rows)[customers]
    cities = np.cumsum((is_move | (np.diff(customers, prepend=-1) > 0)) * rng.integers(1, len(_CITIES), rows))
    order = np.argsort(days.to_numpy(), kind="stable")
    products = rng.integers(max(rows // _ROWS_PER_PRODUCT, 1), size=rows)
    steps = (rng.random(rows) < _PRICE_CHANGE_RATE) * rng.integers(1, 6, rows) * 50
    cents = rng.integers(500, 9000, rows)[products] + pd.Series(steps).groupby(products).cumsum().to_numpy()
    clean = pd.DataFrame(
        {
            "date": (np.datetime64("2024-01-01") + days.to_numpy()[order].astype("m8[D]")).astype(str),
            "customer": np.char.mod("C%05d", customers[order]),
            "city": _CITIES[cities[order] % len(_CITIES)],
            "product": np.char.mod("P%04d", products),
            "price": np.char.mod("%.2f", cents / 100),
            "quantity": rng.integers(1, 10, rows).astype(str),
        }
    )
    dirty = clean.copy()
    for name in ("city", "price"):
        dirty[name] = clean[name].mask(rng.random(rows) < blip_rate, rng.permutation(clean[name]))
    return DirtyTable(dirty, clean)


def make_sales(rows: int, seed: int = 0, key_style: str = "random") -> tuple[DirtyTable, pd.DataFrame]:
    """Return sales whose `buyer` is sometimes mistyped, and the customers that it references.

    Some customers are deleted, so their sales are true orphans. `key_style` is `serial` or `random`.
    """
    rng = np.random.default_rng(seed)
    count = max(rows // 4, 1)
    numbers = np.arange(count) if key_style == "serial" else rng.choice(10**7, count, replace=False)
    customers = pd.DataFrame(
        {
            "id": np.char.mod("C%07d", numbers),
            "email": np.char.mod("%08x@example.org", rng.integers(2**32, size=count)),
            "country": rng.choice(list(_CURRENCIES), count),
        }
    )
    buyers = customers.iloc[rng.integers(count, size=rows)].reset_index(drop=True)
    clean = pd.DataFrame(
        {
            "buyer": buyers["id"],
            "email": buyers["email"],
            "currency": buyers["country"].map(_CURRENCIES),
            "amount": rng.integers(5, 500, rows).astype(str),
        }
    )
    # A typo replaces one digit, with another digit or with a letter.
    characters = clean["buyer"].to_numpy(str).view("U1").reshape(rows, -1)
    mistyped_rows = np.flatnonzero(rng.random(rows) < _MISTYPED_KEY_RATE)
    positions = rng.integers(1, characters.shape[1], len(mistyped_rows))
    characters[mistyped_rows, positions] = rng.choice(list("0123456789OIx"), len(mistyped_rows))
    dirty = clean.assign(buyer=characters.view(f"U{characters.shape[1]}")[:, 0])
    return DirtyTable(dirty, clean), customers[rng.random(count) >= _DELETED_CUSTOMER_RATE]
