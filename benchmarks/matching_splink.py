"""Run Splink for matching_speed.py, on historical_50k or on a table of `make_people`.

python benchmarks/matching_splink.py records.csv clusters.csv

historical_50k has the settings of Splink's documentation. The generated people have the same comparisons
where their columns allow it, and blocking rules on two fields or a phone number, which yield few pairs.
"""

import sys
from dataclasses import dataclass
from typing import Any

import pandas as pd
import splink.comparison_library as comparisons
from splink import DuckDBAPI, Linker, SettingsCreator, block_on

type Rules = list[tuple[str, ...]]  # each rule is the SQL expressions in which a pair is equal


@dataclass(frozen=True)
class SplinkSettings:
    comparisons: list[Any]
    blocking_rules: Rules
    deterministic_rules: Rules  # of high precision, for the estimate of the prior match probability
    training_rules: Rules  # one EM session each
    threshold: float


def build_historical_settings() -> SplinkSettings:
    postcode_area = "substr(postcode_fake,1,3)"
    return SplinkSettings(
        [
            comparisons.ForenameSurnameComparison(
                "first_name", "surname", forename_surname_concat_col_name="full_name"
            ),
            comparisons.DateOfBirthComparison("dob", input_is_string=True),
            comparisons.PostcodeComparison("postcode_fake"),
            comparisons.ExactMatch("birth_place").configure(term_frequency_adjustments=True),
            comparisons.ExactMatch("occupation").configure(term_frequency_adjustments=True),
        ],
        [
            ("substr(first_name,1,3)", "substr(surname,1,4)"),
            ("surname", "dob"),
            ("first_name", "dob"),
            ("postcode_fake", "first_name"),
            ("postcode_fake", "surname"),
            ("dob", "birth_place"),
            (postcode_area, "dob"),
            (postcode_area, "first_name"),
            (postcode_area, "surname"),
            ("substr(first_name,1,2)", "substr(surname,1,2)", "substr(dob,1,4)"),
        ],
        [
            ("first_name", "surname", "dob"),
            ("substr(first_name,1,2)", "surname", "substr(postcode_fake,1,2)"),
            ("dob", "postcode_fake"),
        ],
        [("first_name", "surname"), ("dob",)],
        0.95,
    )


def build_people_settings() -> SplinkSettings:
    return SplinkSettings(
        [
            comparisons.NameComparison("first_name"),
            comparisons.NameComparison("surname"),
            comparisons.DateOfBirthComparison("born", input_is_string=True),
            comparisons.LevenshteinAtThresholds("address", [1, 2]),
            comparisons.LevenshteinAtThresholds("postcode", 1).configure(term_frequency_adjustments=True),
            comparisons.LevenshteinAtThresholds("phone", [1, 2]),
        ],
        [
            ("first_name", "surname"),
            ("surname", "born"),
            ("first_name", "born"),
            ("postcode", "first_name"),
            ("postcode", "surname"),
            ("postcode", "born"),
            ("address", "town"),
            ("phone",),
        ],
        [("first_name", "surname", "born"), ("born", "postcode"), ("first_name", "phone")],
        [("first_name", "surname"), ("born", "postcode")],
        1 - 2**-30,  # the best of ten thresholds; lower ones merge households
    )


def main(input_path: str, output_path: str) -> None:
    records = pd.read_csv(input_path, dtype=str)
    if "dob" in records:
        records["full_name"] = records["first_name"] + " " + records["surname"]
    settings = build_historical_settings() if "dob" in records else build_people_settings()
    model = SettingsCreator(
        link_type="dedupe_only",
        unique_id_column_name="id",
        blocking_rules_to_generate_predictions=[block_on(*keys) for keys in settings.blocking_rules],
        comparisons=settings.comparisons,
    )
    linker = Linker(DuckDBAPI().register(records), model)
    linker.training.estimate_probability_two_random_records_match(
        [block_on(*keys) for keys in settings.deterministic_rules], recall=0.6
    )
    linker.training.estimate_u_using_random_sampling(max_pairs=5e6)
    for keys in settings.training_rules:
        linker.training.estimate_parameters_using_expectation_maximisation(
            block_on(*keys), estimate_without_term_frequencies=True
        )
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(
        linker.inference.predict(), settings.threshold
    )
    clusters.as_pandas_dataframe()[["id", "cluster_id"]].to_csv(output_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
