import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.isotonic import IsotonicRegression

import holo
from holo.datasets.generators import make_orders
from holo.detection.classifier import Calibrator
from holo.detection.ensemble import DetectionSettings, order_by_precision
from holo.detection.hyperparameters import CalibrationHyperparameters
from holo.tensor_ops import fit_isotonic

# Normalization would repair the spelling variant before a detector reads it.
FAST_SETTINGS = {
    "trainer.steps": 5,
    "inference.rounds": 1,
    "detection.steps": 10,
    "normalization.enabled": False,
}
INJECTED_ERRORS = {
    "missing": (1, "weight", "N/A"),
    "type": (2, "weight", "heavy 1"),
    "pattern": (3, "code", "ab_123"),
    "histogram": (4, "day", "2025-03-09"),  # a Sunday
    "gaussian": (5, "weight", "9000"),
    "mixture": (6, "height", "150"),  # between the two modes
    "spelling": (7, "firm", "Sons, & Weber"),
    "rules": (8, "country", "Peru"),
}


def run_clean(frame, settings=None, **options):
    return holo.clean(frame, settings=FAST_SETTINGS | (settings or {}), progress=False, **options)


def get_cells(frame):
    return set(zip(frame["row"], frame["column"], strict=True))


@pytest.fixture(scope="module")
def dirty_frame():
    rng, size = np.random.default_rng(0), 400
    firms = {"Weber & Sons": "Chile", "Acme": "Peru", "Globex": "Mali", "Initech": "Laos", "Hooli": "Fiji"}
    frame = pd.DataFrame(
        {
            "weight": rng.integers(100, 400, size),
            "height": rng.integers(95, 105, size) + 100 * rng.integers(2, size=size),
            "code": [f"AB-{number}" for number in rng.integers(100, 999, size)],
            "day": rng.choice(pd.bdate_range("2025-01-01", "2025-06-01").astype(str), size),
            "firm": ["Weber & Sons"] * 10 + list(rng.choice(list(firms), size - 10)),
        }
    ).astype(str)
    frame["country"] = frame["firm"].map(firms)
    for row, column, text in INJECTED_ERRORS.values():
        frame.loc[row, column] = text
    return frame


@pytest.fixture(scope="module")
def detections(dirty_frame):
    return run_clean(dirty_frame).detections


@pytest.mark.parametrize("name", INJECTED_ERRORS)
def test_detector_flags_its_error_type_and_no_correct_cell(detections, name):
    flagged_cells = get_cells(detections[detections[name]]) - {(8, "firm")}  # violates firm -> country
    assert INJECTED_ERRORS[name][:2] in flagged_cells <= {error[:2] for error in INJECTED_ERRORS.values()}


@pytest.mark.parametrize(
    ("combine", "names", "min_flag_count"),
    [
        ("union", ["histogram"], 1),
        ("union", ["type", "mixture", "rules"], 1),
        ("min_k", ["pattern", "type", "spelling"], 2),
    ],
)
def test_combination_lists_cells_with_enough_flags(dirty_frame, combine, names, min_flag_count, tmp_path):
    result = run_clean(dirty_frame, {"detection.combine": combine, "detection.detectors": ", ".join(names)})
    assert (
        get_cells(result.cells)
        == get_cells(result.detections[result.detections[names].sum(axis=1) >= min_flag_count])
        != set()
    )
    result.save(tmp_path / "model.holo")
    assert get_cells(holo.load(tmp_path / "model.holo").inspect(dirty_frame).cells) == get_cells(result.cells)


def test_order_by_precision_uses_remaining_cells():
    flags = {
        "good": [1, 1, 1, 1, 0, 0, 0, 0],
        "redundant": [1, 1, 1, 0, 1, 0, 0, 0],
        "late": [0, 0, 0, 0, 0, 1, 1, 0],
    }
    is_error = torch.tensor([1, 1, 1, 1, 0, 1, 1, 0]).bool()
    flags = {name: torch.tensor(hits).bool() for name, hits in flags.items()}
    order = order_by_precision(
        flags, torch.ones(8).bool(), is_error, torch.full((8,), 0.5), DetectionSettings()
    )
    assert order == {"good": round(5 / 6, 4), "late": 0.75}


def test_ordered_combination_drops_detector_below_min_precision(dirty_frame):
    labels = dirty_frame[4:6].assign(_row=[4, 5], weight=[dirty_frame["weight"][4], "300"])
    duplicated = pd.concat([dirty_frame, dirty_frame[4:6]], ignore_index=True)
    settings = {
        "detection.combine": "ordered",
        "detection.detectors": "histogram,gaussian",
        "detection.min_precision": 0.3,
    }
    assert (401, "weight") in get_cells(run_clean(duplicated, settings, labels=labels).cells)
    assert (400, "day") not in get_cells(run_clean(duplicated, settings, labels=labels).cells)


def flag_reserved_codes(rows):
    return pd.DataFrame({"code": rows["code"].str.endswith("00")})


class CodeLength:
    feature = True

    def __call__(self, rows):
        return pd.DataFrame({"code": rows["code"].str.len()})


def test_custom_detector_flags_cells_and_custom_feature_does_not(dirty_frame, tmp_path):
    result = run_clean(
        dirty_frame.assign(code=dirty_frame["code"].mask(dirty_frame.index == 9, "AB-100")),
        detectors=[flag_reserved_codes, CodeLength],
    )
    detector_cells = result.cells.query("kind == 'detector'")
    assert (9, "code") in get_cells(detector_cells)
    assert detector_cells["observed"].str.endswith("00").all()
    assert set(detector_cells["reason"]) == {"flagged by flag_reserved_codes"}
    assert set(detector_cells["action"]) == {"flagged"}
    result.save(tmp_path / "model.holo")
    with pytest.raises(holo.InputError, match="custom detectors: flag_reserved_codes, CodeLength"):
        holo.load(tmp_path / "model.holo").transform(dirty_frame)
    cleaner = holo.load(tmp_path / "model.holo", detectors=[CodeLength, flag_reserved_codes])
    assert (0, "code") in get_cells(cleaner.inspect(dirty_frame[20:21].assign(code="AB-200")).cells)


def test_model_file_omits_import_paths(dirty_frame, tmp_path, monkeypatch):
    (tmp_path / "house_rules.py").write_text("def no_codes(rows):\n    return rows[['code']] == 'none'\n")
    monkeypatch.syspath_prepend(tmp_path)
    run_clean(dirty_frame, {"detection.custom": "house_rules:no_codes"}).save(tmp_path / "model.holo")
    assert b"house_rules" not in (tmp_path / "model.holo").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"settings": {"detection.combine": "union", "detection.detectors": "patern"}},
            "Did you mean 'pattern'",
        ),
        ({"settings": {"detection.detectors": "pattern"}}, "needs detection.combine"),
        ({"settings": {"detection.combine": "min_k", "detection.detectors": "type"}}, "only 1 detectors"),
        ({"settings": {"detection.custom": "no_such_module:thing"}}, "Cannot load the detector"),
        ({"detectors": [flag_reserved_codes, flag_reserved_codes]}, "is not unique"),
        ({"detectors": [lambda rows: rows[:1]]}, "one row for each"),
        ({"detectors": [lambda rows: rows]}, "numbers or booleans"),
        ({"detectors": [lambda rows: rows[["code"]].map(len)]}, "must return probabilities"),
    ],
)
def test_invalid_detector_configuration_raises(dirty_frame, options, message):
    with pytest.raises(holo.InputError, match=message):
        run_clean(dirty_frame[:40], **options)


def test_classifier_finds_most_errors_without_labels():
    example = make_orders(800, 5)
    settings = {
        "detection.combine": "union",
        "detection.detectors": "classifier",
        "detection.steps": 50,
        "inference.rounds": 2,
    }
    flagged_cells = run_clean(example.dirty, settings, key="order_id").cells
    is_error = (example.dirty != example.clean).to_numpy()
    hits = is_error[flagged_cells["row"], example.dirty.columns.get_indexer(flagged_cells["column"])]
    assert hits.mean() > 0.75
    assert hits.sum() > 0.7 * is_error.sum()


@pytest.mark.parametrize("seed", range(5))
def test_fit_isotonic_matches_scikit_learn(seed):
    fractions, weights = np.random.default_rng(seed).random((2, 12))
    expected = IsotonicRegression().fit_transform(range(12), fractions, sample_weight=weights)
    assert fit_isotonic(torch.tensor(fractions * weights), torch.tensor(weights)).numpy() == pytest.approx(
        expected, abs=1e-6
    )


def test_calibrator_matches_exact_posterior():
    rng = torch.Generator().manual_seed(0)
    correct_logits, error_logits, synthetic_logits = (
        torch.randn(size, generator=rng) + mean for size, mean in ((20_000, 0), (400, 4), (4000, 4))
    )
    table_logits, no_labels = torch.cat([correct_logits, error_logits]), torch.zeros(0)
    calibrator = Calibrator.from_scores(
        table_logits,
        synthetic_logits,
        torch.full((4000,), 0.1),
        no_labels,
        no_labels,
        params=CalibrationHyperparameters(),
        redistribute_excess=True,
    )
    expected = (4 * table_logits - 8 + np.log(400 / 20_000)).sigmoid()
    assert (calibrator(table_logits) - expected)[table_logits > 2].abs().mean() < 0.08
    assert (
        Calibrator.from_scores(
            table_logits,
            synthetic_logits,
            torch.zeros(4000),
            no_labels,
            no_labels,
            params=CalibrationHyperparameters(),
            redistribute_excess=True,
        )(table_logits).max()
        == 0
    )
