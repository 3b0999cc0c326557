from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import holo

VERSION_1_MODEL_PATH = Path(__file__).parent / "stored" / "version1.holo"


@pytest.fixture(scope="module")
def model_path(people, tmp_path_factory):
    """The path of a model fitted on the first 450 rows."""
    path = tmp_path_factory.mktemp("matcher") / "model.holo"
    clone(holo.Matcher(key="id")).fit(people[0][:450].assign(id="secret")).save(path)
    return path


def test_inspect_assigns_clusters_independently_of_batch(people, model_path):
    (table, entity_ids), matcher = people, holo.load(model_path)
    assignment = matcher.inspect(table[450:])
    expected_clusters = (
        pd.Series(matcher.labels_, entity_ids[:450])
        .groupby(level=0)
        .first()
        .reindex(entity_ids[450:])
        .to_numpy()
    )
    assert (assignment["is_new"] == np.isnan(expected_clusters)).mean() > 0.98
    assert (assignment["cluster"] == expected_clusters)[~assignment["is_new"]].mean() > 0.98
    assert assignment["cluster"][assignment["is_new"]].min() > matcher.labels_.max()
    small_batch = matcher.inspect(table[590:].iloc[::-1, ::-1])
    pd.testing.assert_frame_equal(
        small_batch[["probability", "is_new"]], assignment[["probability", "is_new"]][:-11:-1]
    )
    assert b"secret" not in model_path.read_bytes()


def test_adapt_keeps_cluster_ids_and_adds_new_rows(people, model_path, tmp_path):
    matcher, batch = holo.load(model_path), people[0][450:]
    initial_labels, assignment = matcher.labels_.copy(), matcher.adapt(batch)
    new_rows = assignment[assignment["is_new"]]
    assert new_rows["cluster"].nunique() == len(set(people[1][new_rows.index])) < len(new_rows)
    matcher.save(tmp_path / "adapted.holo")
    reloaded = holo.load(tmp_path / "adapted.holo")
    assert reloaded.labels_.tolist() == [*initial_labels, *assignment["cluster"]]
    assert reloaded.predict(batch).tolist() == assignment["cluster"].tolist()


def test_adapt_reports_bridge_without_merging_clusters(people):
    table = people[0].copy()
    complete_row = table[(table != "").all(axis=1) & ~pd.Series(people[1]).duplicated(keep=False)][:1]
    partial_rows = [
        complete_row.assign(address="", town="", postcode="", phone=""),
        complete_row.assign(first_name="", surname="", born=""),
    ]
    matcher = holo.Matcher().fit(pd.concat([*partial_rows, table.drop(complete_row.index)]))
    assignment = matcher.adapt(complete_row).iloc[0]
    assert {assignment["cluster"], assignment["bridges"]} == {0, 1} == set(matcher.labels_[:2])


def test_link_model_assigns_new_rows_to_left_table(linkage_tables, tmp_path):
    (left, left_ids), (right, right_ids) = linkage_tables
    holo.link(left, right[:100], progress=False).save(tmp_path / "model.holo")
    predicted_clusters = holo.load(tmp_path / "model.holo").predict(right[100:])
    assert (predicted_clusters == pd.Index(left_ids).get_indexer(right_ids[100:])).mean() > 0.9


def test_predict_names_missing_columns(people, model_path):
    with pytest.raises(holo.InputError, match=r"'born'\. Did you mean 'Born'"):
        holo.load(model_path).predict(people[0].rename(columns={"born": "Born"}))


def test_version_1_model_loads_and_predicts():
    rows = [
        ("Jonh Smith", "12 Oak Street", "Boston", "617 555 0101"),
        ("Ann Lee", "1 Hill Way", "Reno", "775-555-0123"),
    ]
    assignment = holo.load(VERSION_1_MODEL_PATH).inspect(
        pd.DataFrame(rows, columns=["name", "address", "city", "phone"])
    )
    assert assignment[["cluster", "is_new"]].to_numpy().tolist() == [[0, False], [4, True]]


def run_all_tasks(table, device):
    labels = pd.DataFrame({"left_row": [0], "right_row": [1], "match": ["no"]})
    result = holo.dedupe(table[:200], labels, device=device, progress=False)
    link_result = holo.link(table[::2], table[1::2], device=device, progress=False)
    assignment = holo.Matcher(device=device).fit(table[:200]).adapt(table[200:])
    return (
        result.clusters,
        result.merged,
        assignment[["cluster"]],
        link_result.matches.iloc[:, :2],
        result.questions,
    )


def test_tensors_are_created_on_requested_device(people, monkeypatch):
    """A tensor created without a device is put on "meta". That default is thread-local, so use one thread."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected_frames = run_all_tasks(people[0], "cpu")
    with torch.device("meta"):
        for actual, expected in zip(run_all_tasks(people[0], "cpu"), expected_frames, strict=True):
            pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_cuda_results_equal_cpu_results(people):
    for cuda_frame, cpu_frame in zip(
        run_all_tasks(people[0], "cuda")[:-1], run_all_tasks(people[0], "cpu"), strict=False
    ):
        pd.testing.assert_frame_equal(cuda_frame, cpu_frame)
