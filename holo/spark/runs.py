"""`holo score --spark`: score a directory of Parquet files in a Spark session, and write the results."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException, PythonException
from pyspark.sql import DataFrame, SparkSession

from holo.errors import InputError
from holo.io.base import compute_file_sha256
from holo.io.output_directory import MANIFEST_PATH, stage_outputs
from holo.io.parquet_directory import check_table_format, is_delta_table, list_parquet_files
from holo.io.results import serialize_result_csv
from holo.io.summary import MODEL_FILE, RunOutput, describe_run, write_summary
from holo.progress import StageTracker
from holo.registry import split_names
from holo.spark.frames import make_positional_names, rename_by_position, spark_job_scope
from holo.spark.scoring import read_model, score_frame

CLEANED_DIRECTORY = "cleaned"
_SESSION_OPTIONS = {
    "spark.sql.caseSensitive": "true",
    "spark.sql.parquet.mergeSchema": "true",  # keeps a column that only some files have
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # zip=02134 keeps its zero
}


def run_spark_score(
    model_path: Path,
    table_path: Path,
    master: str,
    output_directory: Path,
    overrides: Mapping[str, Any],
    stages: StageTracker,
) -> RunOutput:
    """Score the table. Executors must see `table_path` and `output_directory` under the same paths."""
    _check_paths(table_path, output_directory)
    with stages.time_stage("load"):
        checkpoint = read_model(model_path, overrides)
    input_paths = [model_path, table_path, output_directory / MODEL_FILE]
    with (
        spark_job_scope(),
        stage_outputs(output_directory, [], input_paths) as staging,
        open_session(master) as session,
    ):
        try:
            with stages.time_stage("score"):
                frame = _read_parquet(session, table_path)
                result = score_frame(checkpoint, frame, split_names(overrides.get("detection.custom", "")))
            with stages.time_stage("write"):
                _write_parts(result.table, staging / CLEANED_DIRECTORY)
                _write_csv(result.cells, staging / "cells.csv")
                result.unpersist()
        except PythonException:
            raise
        except (Py4JError, PySparkException) as error:
            raise InputError(
                f"Spark failed on {table_path}: {format_spark_error(error)}. "
                "Check that it contains Parquet files with one schema, "
                f"and that every executor can reach it and {output_directory}."
            ) from None
        summary = {
            "command": "score",
            # Hashing the files would have the driver read them all.
            "input": {"path": str(table_path), "sha256": "", "files": len(frame.inputFiles())},
            "cleaned": CLEANED_DIRECTORY,
            "model": {"path": str(model_path), "sha256": compute_file_sha256(model_path)},
            "spark": {"master": session.sparkContext.master, "version": session.version},
            **result.totals.to_summary(checkpoint, result.drift, result.notes),
            **describe_run(checkpoint.settings.to_flat_dict() | {"device": "cpu"}, stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


@contextmanager
def open_session(master: str) -> Iterator[SparkSession]:
    """Reuse the active Spark context, or start one. A local master listens only on loopback."""
    active_session, builder = (
        SparkSession.getActiveSession(),
        SparkSession.builder.appName("holo").master(master),
    )
    if master.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        builder = builder.config("spark.ui.enabled", "false")
    try:
        session = (
            active_session.newSession()
            if active_session
            else builder.config("spark.log.level", "ERROR").getOrCreate()
        )
    except (Py4JError, PySparkException) as error:
        raise InputError(
            f"Spark did not start on {master!r}: {format_spark_error(error)}. It needs Java 17 or later, "
            "and a master such as local[4] or spark://HOST:7077."
        ) from None
    for name, value in _SESSION_OPTIONS.items():
        session.conf.set(name, value)
    try:
        yield session
    finally:
        if not active_session:
            session.stop()


def format_spark_error(error: Exception) -> str:
    """Return the first line of the message, without the Java stack trace."""
    cause = getattr(error, "java_exception", None)
    return str(cause.getMessage() if cause else error).strip().partition("\n")[0].rstrip(".")


def _check_paths(table_path: Path, output_directory: Path) -> None:
    """Reject paths that would mix unrelated files, because all files in a directory form one table."""
    if not table_path.exists():
        raise InputError(f"{table_path} does not exist. With --spark, pass a Parquet file or directory.")
    if output_directory.resolve().is_relative_to(table_path.resolve()) or table_path.resolve().is_relative_to(
        (output_directory / CLEANED_DIRECTORY).resolve()
    ):
        raise InputError(f"The results would mix with the files of {table_path}. Choose another --out.")
    manifest = (
        json.loads((output_directory / MANIFEST_PATH).read_bytes())
        if (output_directory / MANIFEST_PATH).exists()
        else {}
    )
    if any(
        manifest.get(f"{CLEANED_DIRECTORY}/{path.name}") != (path.is_file() and compute_file_sha256(path))
        for path in (output_directory / CLEANED_DIRECTORY).glob("*")
    ):
        raise InputError(
            f"{output_directory / CLEANED_DIRECTORY} contains files that holo did not write. "
            "Move them, or choose another --out."
        )


def _read_parquet(session: SparkSession, table_path: Path) -> DataFrame:
    """Read the rows in the order of their file paths. Spark's default order depends on file sizes."""
    table_path, reader = table_path.resolve(), session.read
    paths = [table_path]
    if table_path.is_dir():
        check_table_format(table_path)
    if is_delta_table(table_path):  # the directory also holds the files that were removed
        paths, reader = list_parquet_files(table_path), reader.option("basePath", f"file://{table_path}")
    frame = reader.parquet(*("file://" + re.sub(r"[][*?{}\\]", r"\\\g<0>", str(path)) for path in paths))
    metadata, names = frame.metadataColumn("_metadata"), make_positional_names(len(frame.columns))
    located = frame.select("*", metadata["file_path"], metadata["row_index"]).toDF(*names, "file", "line")
    partition_count = max(frame.rdd.getNumPartitions(), session.sparkContext.defaultParallelism)
    ordered = located.repartitionByRange(partition_count, "file", "line").sortWithinPartitions("file", "line")
    return ordered.select(*names).toDF(*frame.columns)


def _write_parts(frame: DataFrame, directory: Path) -> list[Path]:
    """Write Parquet files whose names follow the row order, without Spark's checksum and marker files."""
    frame.write.parquet(f"file://{directory.resolve()}")
    part_paths = sorted(directory.glob("part-*"), key=lambda path: (int(path.name.split("-")[1]), path.name))
    for path in set(directory.iterdir()) - set(part_paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return [path.rename(directory / f"part-{index:06}.parquet") for index, path in enumerate(part_paths)]


def _write_csv(frame: DataFrame, path: Path) -> None:
    parts_directory = path.with_suffix(".parts")
    with path.open("wb") as file:
        file.write(serialize_result_csv(pd.DataFrame(columns=frame.columns)))
        for part_path in _write_parts(rename_by_position(frame), parts_directory):
            with pq.ParquetFile(part_path) as parquet_file:
                file.writelines(
                    serialize_result_csv(batch.to_pandas(), header=False)
                    for batch in parquet_file.iter_batches()
                )
    shutil.rmtree(parts_directory)
