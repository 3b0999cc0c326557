"""Measure how a Cleaner as the first pipeline step affects regressors fitted and tested on dirty rows.

python benchmarks/downstream.py diamonds.csv:price gapminder.csv:lifeExp
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from injected import corrupt_table
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import holo


def parse_numbers(table: pd.DataFrame) -> pd.DataFrame:
    return table.apply(pd.to_numeric, errors="coerce")


def evaluate_regressors(table: pd.DataFrame, target: pd.Series, use_cleaner: bool, seed: int) -> list[float]:
    """Return the R² of ridge regression and of gradient boosting, on a held-out 25% of the rows."""
    is_numeric = parse_numbers(table).notna().mean().to_numpy() > 0.5
    numeric_encoder = make_pipeline(FunctionTransformer(parse_numbers), SimpleImputer(), StandardScaler())
    encoder = ColumnTransformer(
        [("numbers", numeric_encoder, is_numeric)],
        remainder=OneHotEncoder(handle_unknown="ignore", min_frequency=5, sparse_output=False),
    )
    preprocessor = make_pipeline(holo.Cleaner(seed=seed) if use_cleaner else "passthrough", encoder)
    train_table, test_table, train_target, test_target = train_test_split(table, target, random_state=seed)
    train_features, test_features = (
        preprocessor.fit_transform(train_table),
        preprocessor.transform(test_table),
    )
    models = (Ridge(), HistGradientBoostingRegressor(random_state=seed))
    return [model.fit(train_features, train_target).score(test_features, test_target) for model in models]


def main(tasks: list[str], rate: float = 0.03, rows: int = 4000, seed: int = 0) -> None:
    """Print a Markdown table of R² for each FILE:TARGET task, on a sample of at most --rows rows.

    Each of three error types corrupts a fraction --rate of the feature cells. The target is not corrupted.
    """
    print(f"| Table | Original | Original, Cleaner | Dirty | Dirty, Cleaner |\n|{'---|' * 5}")
    for task in tasks:
        path, _, target_name = task.rpartition(":")
        table = pd.read_csv(path, dtype=str, keep_default_na=False).sample(frac=1, random_state=seed)
        has_target = pd.to_numeric(table[target_name], errors="coerce").notna()
        table = table[has_target][:rows].reset_index(drop=True)
        target = pd.to_numeric(table.pop(target_name))
        entries = [
            "{:.3f} / {:.3f}".format(*evaluate_regressors(features, target, use_cleaner, seed))
            for features in (table, corrupt_table(table, rate, np.random.default_rng(seed)))
            for use_cleaner in (False, True)
        ]
        print(f"| {Path(path).stem}, {target_name} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
