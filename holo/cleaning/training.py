"""Fit a model to a table in chunks, and score those chunks. Memory, files and Spark share this code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.encoded_chunks import EncodedChunk, EncodedChunks, collect_codes, collect_proposals
from holo.cleaning.encoding import TableEncoding, encode_table
from holo.cleaning.fit import FitConfig, FitResult, TrainingData, fit_model
from holo.cleaning.options import CleaningOptions
from holo.cleaning.result import CleaningResult
from holo.cleaning.resume import FileCheckpointStore
from holo.cleaning.score import Batch, BatchScorer
from holo.detection.custom import Detector
from holo.inference.batch import CellScorer
from holo.inference.predictions import CellPredictions
from holo.inference.shards import Shard, ShardedTable
from holo.io.base import EditableTable
from holo.progress import StageTracker
from holo.repair.constraints import ConstraintModel, TableEvidence
from holo.table.chunked_table import ChunkedTable
from holo.table.code_table import CodeTable
from holo.tensor_ops import index_fields

ShardBuilder = Callable[[EncodedChunks, Callable[[EncodedChunk], Shard]], ShardedTable]


@dataclass(frozen=True)
class ChunkScorer:
    """Scores the chunks of the training table. Tasks receive it, so it holds no chunk."""

    encoding: TableEncoding
    checkpoint: CleaningCheckpoint
    scorer: CellScorer  # its vocabulary covers all chunks
    detectors: Sequence[Detector]
    unlabelled_predictions: CellPredictions | None  # as in `FitResult`, but by index of the encoded row
    evidence: TableEvidence

    def with_checkpoint(self, checkpoint: CleaningCheckpoint) -> "ChunkScorer":
        """Return a copy for `checkpoint`, whose model may differ only in its training row index."""
        return replace(self, checkpoint=checkpoint, scorer=replace(self.scorer, model=checkpoint.model))

    def score_chunk(
        self, source: EditableTable, chunk: EncodedChunk, stages: StageTracker, fit: FitResult | None = None
    ) -> CleaningResult:
        """Score `chunk`, which encodes `source`. If it is the whole table, pass `fit` to reuse its work."""
        with stages.time_stage("mend"):
            preprocessed = self.encoding.preprocess_chunk(chunk)
        batch = Batch(
            BatchScorer(self.checkpoint, stages, self.detectors),
            self.checkpoint,
            self.scorer,
            source,
            chunk.row_indices,
            self.encoding.build_normalized_cells(chunk),
            preprocessed,
        )
        predictions = fit.sample_predictions if fit else None
        if not fit or fit.is_sampled:
            sample_run = predictions.detection_run if predictions else None
            predictions = batch.run_detectors((), self._select_unlabelled_predictions(chunk), sample_run)
        evidence = replace(self.evidence, first_index=chunk.first_index)
        return replace(batch.build_result((), predictions), table_evidence=evidence)

    def _select_unlabelled_predictions(self, chunk: EncodedChunk) -> CellPredictions | None:
        if (predictions := self.unlabelled_predictions) is None:
            return None
        rows = predictions.rows - chunk.first_index
        return index_fields(replace(predictions, rows=rows), (rows >= 0) & (rows < len(chunk.codes)))


@dataclass(frozen=True)
class ChunkedFit:
    chunks: EncodedChunks
    chunk_scorer: ChunkScorer  # it recognizes only the rows of the training sample
    fit: FitResult
    notes: list[str]
    checkpoint_store: FileCheckpointStore | None


def fit_chunks(
    table: ChunkedTable,
    build_shards: ShardBuilder,
    options: CleaningOptions,
    config: FitConfig,
    stages: StageTracker,
) -> ChunkedFit:
    """Encode `table`, which is consumed, and fit a model to the shards that `build_shards` stores."""
    names, settings, types = config.modelled_names, config.settings, config.columns.types
    with stages.time_stage("encode"):
        format_samples = dict(zip(names, table.sample_format_cells(names), strict=True))
        constraints = ConstraintModel.from_table(
            table.select_columns(names),
            config.user_rules,
            options.related_tables,
            config.columns,
            settings.constraints,
        )
        orphan_counts = [key.count_orphans(table, types) for key in constraints.foreign_keys]
    chunks, encoding = encode_table(table, options, config, constraints, stages)
    vocabulary, supervision = encoding.vocabulary, encoding.supervision
    with stages.time_stage("mend"):
        shards = build_shards(chunks, encoding.build_shard)
    with stages.time_stage("histories"):
        constraints = constraints.fit_histories(
            vocabulary,
            _to_code_table(shards, len(names)),
            format_samples,
            config.user_rules,
            settings.constraints,
        )
        params = settings.constraints.hyperparameters.temporal
        analyses = [
            history.analyze_training_rows(vocabulary, types, params) for history in constraints.histories
        ]

    data = TrainingData(
        shards,
        vocabulary,
        encoding.claims,
        supervision,
        encoding.normalizer,
        constraints,
        encoding.labels.entries[:, 0],
        lambda indices: encoding.preprocess_rows(
            indices, collect_codes(chunks, indices), collect_proposals(chunks, indices)
        ),
    )
    store = FileCheckpointStore(options.resume_directory, data, config) if options.resume_directory else None
    fit = fit_model(data, config, stages, store)
    unlabelled = fit.unlabelled_predictions
    if unlabelled is not None:
        unlabelled = replace(unlabelled, rows=fit.sample_rows[unlabelled.rows])
    evidence = TableEvidence(orphan_counts, analyses)
    chunk_scorer = ChunkScorer(encoding, fit.checkpoint, fit.scorer, config.detectors, unlabelled, evidence)
    notes = config.notes + encoding.notes + constraints.notes + (store.notes if store else [])
    return ChunkedFit(chunks, chunk_scorer, fit, notes, store)


def _to_code_table(shards: ShardedTable, column_count: int) -> CodeTable:
    """Return a view of the first `column_count` columns of `shards`."""

    def map_sum(function: Callable[[int, np.ndarray], Any]) -> Any:
        return shards.map_sum(
            lambda shard: function(
                int(shard.row_indices[:1].sum()), shard.codes[:, :column_count].cpu().numpy()
            )
        )

    return CodeTable(map_sum, column_count)
