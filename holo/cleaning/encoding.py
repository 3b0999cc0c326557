"""Encode a training table, and apply its labels, mappings and reference tables, one chunk at a time.

A table in memory is one chunk. No result depends on the chunks, so files and Spark give the same model.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from holo.cleaning.encoded_chunks import EncodedChunk, EncodedChunks, collect_codes, count_codes, number_rows
from holo.cleaning.fit import CLUSTER_COLUMN, FitConfig
from holo.cleaning.normalization import fit_normalizer
from holo.cleaning.options import CleaningOptions, CleaningSettings
from holo.discovery.claims import ClaimColumns
from holo.inference.initialization import detect_claim_structure
from holo.inference.shards import Shard
from holo.intension.cooccurrence import hash_code_rows
from holo.normalization.normalizer import CodeMapping, Normalizer
from holo.progress import StageTracker
from holo.realizer.synthesis.learning import learn_rewrites
from holo.repair.constraints import ConstraintModel
from holo.repair.normalized import NormalizedCells
from holo.supervision.inputs import append_context_columns, load_cell_labels, load_references
from holo.supervision.preprocessing import EncodedLabels, PreprocessedTable, Supervision, predict_errors
from holo.supervision.reference import ReferenceTable
from holo.table.cell_texts import encode_cell_texts
from holo.table.chunked_table import ChunkedTable, RowCounts, TextChunk
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import infer_value_format
from holo.table.records import find_record_rows
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import resolve_device


@dataclass(frozen=True)
class TableEncoding:
    """What the encoded chunks of a table share. Tasks receive it, so it holds no chunk."""

    settings: CleaningSettings
    vocabulary: Vocabulary  # covers the normalized values, the labels and the proposals
    claims: ClaimColumns | None
    supervision: Supervision
    normalizer: Normalizer
    mapping: CodeMapping
    labels: EncodedLabels  # by index of the encoded row
    notes: list[str]

    def preprocess_rows(
        self, indices: np.ndarray, codes: np.ndarray, proposals: pd.DataFrame | None
    ) -> PreprocessedTable:
        """Apply `proposals` and the labels to the normalized `codes` of the rows `indices`."""
        return PreprocessedTable.from_proposals(
            self.supervision,
            self.vocabulary,
            torch.as_tensor(codes, device=resolve_device(self.settings.device)),
            proposals,
            self.labels.select_rows(indices),
            self.settings.realizer.hyperparameters,
        )

    def preprocess_chunk(self, chunk: EncodedChunk) -> PreprocessedTable:
        return self.preprocess_rows(chunk.indices, chunk.codes, chunk.proposals)

    def build_shard(self, chunk: EncodedChunk) -> Shard:
        preprocessed = self.preprocess_chunk(chunk)
        return Shard.from_codes(preprocessed.codes, preprocessed.label_masks, chunk.first_index)

    def build_normalized_cells(self, chunk: EncodedChunk) -> NormalizedCells:
        probability = self.settings.normalization.hyperparameters.converted_probability
        return NormalizedCells(self.normalizer, self.mapping, chunk.observed_codes, probability)


def encode_table(
    table: ChunkedTable,
    options: CleaningOptions,
    config: FitConfig,
    constraints: ConstraintModel,
    stages: StageTracker,
) -> tuple[EncodedChunks, TableEncoding]:
    """Encode `table` with its context columns, normalize it, and learn from the labels. It is consumed."""
    names, columns, settings = config.modelled_names, config.columns, config.settings
    params, device = settings.supervision.hyperparameters, resolve_device(settings.device)
    cluster_ids = _cluster_duplicates(table, config, stages) if settings.dedupe else None
    with stages.time_stage("encode"):
        label_frame, label_notes = load_cell_labels(options.labels, table, names, columns.key_columns, params)
        references, reference_notes = load_references(options.reference, table, names, params)
        context_names = _add_context_columns(table, names, references, constraints, cluster_ids)
        vocabulary, chunks = _encode_chunks(table, [*names, *context_names], label_frame, columns.types)
        chunks, row_count, label_indices = number_rows(chunks, label_frame["row"].to_numpy())
        claim_params = settings.discovery.hyperparameters.claims
        first_rows = collect_codes(chunks, np.arange(min(claim_params.detection_rows, row_count)))
        claims = detect_claim_structure(
            vocabulary,
            torch.as_tensor(first_rows[:, : len(names)], device=device),
            columns.source_column,
            claim_params,
        )
        del first_rows
    with stages.time_stage("normalize"):
        label_columns = label_frame["column"].to_numpy()
        if len(label_frame):
            labelled_indices, positions = np.unique(label_indices, return_inverse=True)
            observed_codes = collect_codes(chunks, labelled_indices)[positions, label_columns]
            label_frame["observed"] = vocabulary.texts[observed_codes]
        normalizer, mapping = fit_normalizer(chunks, vocabulary, claims, config, label_frame)
        if len(mapping.normalized_codes) or mapping.swaps:
            chunks = chunks.map_parts(
                lambda chunk: replace(chunk, codes=mapping.normalize_codes(chunk.codes))
            )
    with stages.time_stage("mend"):
        vocabulary, label_codes = encode_cell_texts(
            mapping.vocabulary, label_columns, label_frame["value"].to_numpy(object)
        )
        labels = EncodedLabels(np.stack([label_indices, label_columns, label_codes, label_frame["holds"]], 1))
        supervision = Supervision(references=references, context_columns=context_names)
        if settings.dedupe:
            all_codes = collect_codes(chunks, np.arange(row_count))
            supervision = supervision.with_cluster_codes(torch.as_tensor(all_codes, device=device))
        encoding = TableEncoding(
            settings,
            vocabulary,
            claims,
            supervision,
            normalizer,
            mapping,
            labels,
            label_notes + reference_notes,
        )
        if len(label_frame):
            encoding = replace(encoding, supervision=_learn_from_labels(chunks, row_count, encoding))
        return _add_proposals(chunks, encoding)


def _cluster_duplicates(table: ChunkedTable, config: FitConfig, stages: StageTracker) -> pa.Array:
    """Return the cluster id of each row that has a duplicate, and "" elsewhere. This loads all rows."""
    from holo.matching.pipeline import cluster_rows  # loads FAISS

    all_rows = table.take_rows(np.arange(len(table)), config.modelled_names)
    cluster_ids = cluster_rows(all_rows, config.settings.seed, config.settings.device, stages)
    has_duplicate = np.bincount(cluster_ids)[cluster_ids] > 1
    return pa.array(np.where(has_duplicate, np.char.add("#", cluster_ids.astype(str)), ""), TEXT_TYPE)


def _add_context_columns(
    table: ChunkedTable,
    names: list[str],
    references: list[ReferenceTable],
    constraints: ConstraintModel,
    cluster_ids: pa.Array | None,
) -> tuple[str, ...]:
    """Add the columns that are only evidence to `table`, and return their names."""
    if not (references or constraints.foreign_keys or constraints.similar_rows) and cluster_ids is None:
        return ()

    def lookup_columns(chunk: TextChunk) -> Table:
        modelled_table = chunk.table.select_columns(names)
        columns = constraints.lookup_context_columns(modelled_table)
        if cluster_ids is not None:
            columns = {CLUSTER_COLUMN: cluster_ids.slice(chunk.first_row, len(chunk.table))} | columns
        extended = append_context_columns(modelled_table, references, columns)
        return extended.select_columns(extended.column_names[len(names) :])

    return table.add_context_columns(lookup_columns)


def _encode_chunks(
    table: ChunkedTable, names: list[str], label_frame: pd.DataFrame, types: dict[str, str]
) -> tuple[Vocabulary, EncodedChunks]:
    """Return the vocabulary of the columns `names`, and the chunks of their records and labelled rows."""
    values, labelled_rows = table.collect_distinct_values(names), np.unique(label_frame["row"])
    formats = list(map(infer_value_format, table.sample_format_cells(names), map(types.get, names)))
    vocabulary = Vocabulary.from_columns(names, formats, values)

    def encode_chunk(chunk: TextChunk) -> EncodedChunk:
        codes = np.empty((len(chunk.table), len(names)), np.int64)
        for column, cells in enumerate(chunk.encode_columns(names)):
            value_codes = vocabulary.codes_by_column[column]
            if not cells.dictionary.equals(values[column]):
                value_codes = value_codes[pc.index_in(cells.dictionary, values[column]).to_numpy()]
            codes[:, column] = value_codes[cells.indices.to_numpy()]
        rows = find_record_rows(chunk.table, vocabulary, codes)
        if len(rows) < len(codes):
            rows = np.union1d(rows, chunk.select_local_rows(labelled_rows))
            codes = codes[rows]
        return EncodedChunk(chunk.first_row, rows, 0, codes, codes)

    return vocabulary, table.chunks.map_parts(encode_chunk)


def _learn_from_labels(chunks: EncodedChunks, row_count: int, encoding: TableEncoding) -> Supervision:
    """Return the supervision with the labels keyed by row hash, and with the rewrites that they teach."""
    settings, supervision, claims = encoding.settings, encoding.supervision, encoding.claims
    params = settings.realizer.hyperparameters
    column_count = len(encoding.vocabulary.column_names) - len(supervision.context_columns)
    sample_size = min(params.rewrites.determinant_sample_size, row_count)
    sampled_indices = np.random.default_rng(settings.seed).choice(row_count, sample_size, replace=False)
    indices = np.union1d(sampled_indices, encoding.labels.entries[:, 0])
    codes, labels = collect_codes(chunks, indices), encoding.labels.select_rows(indices)

    def hash_rows(codes: np.ndarray) -> np.ndarray:
        return hash_code_rows(torch.from_numpy(codes[:, :column_count])).numpy()

    def count_duplicates(chunk: EncodedChunk) -> np.ndarray:
        positions = pd.Index(distinct_hashes).get_indexer(hash_rows(chunk.codes))
        return np.bincount(positions[positions >= 0], minlength=len(distinct_hashes))

    hash_indices, distinct_hashes = pd.factorize(row_hashes := hash_rows(codes))
    duplicate_counts = chunks.map_sum(count_duplicates)[hash_indices]
    supervision = replace(supervision, labels=labels.index_by_row_hash(codes, row_hashes, duplicate_counts))
    if not (settings.realizer.enabled and settings.realizer.rewrites):
        return supervision
    value_counts = count_codes(chunks, len(encoding.mapping.vocabulary))
    rewrites = learn_rewrites(
        encoding.vocabulary,
        codes,
        labels.to_code_matrix(codes),
        # The source model must see each claimed value as its source wrote it.
        [column for column in range(column_count) if not claims or column not in claims.attributes],
        value_counts,
        settings.seed,
        settings.intension.hyperparameters.purity,
        params,
        row_count,
    )
    return replace(supervision, rewrites=rewrites, value_counts=value_counts)


def _add_proposals(chunks: EncodedChunks, encoding: TableEncoding) -> tuple[EncodedChunks, TableEncoding]:
    """Predict errors by the rewrites and references, and add the suggested texts to the vocabulary."""
    settings, supervision, vocabulary = encoding.settings, encoding.supervision, encoding.vocabulary
    if not (supervision.rewrites or supervision.references):
        return chunks, encoding

    def predict_chunk(chunk: EncodedChunk) -> EncodedChunk:
        params = settings.realizer.hyperparameters, settings.supervision.hyperparameters
        return replace(chunk, proposals=predict_errors(supervision, vocabulary, chunk.codes, *params))

    def list_suggestions(chunk: EncodedChunk) -> RowCounts:
        frame = pd.DataFrame({"column": [], "text": []}) if chunk.proposals is None else chunk.proposals
        frame = frame[frame["text"].notna()]
        columns = (
            pa.array(frame["column"].to_numpy(np.int64)),
            pa.array(frame["text"].to_numpy(object), TEXT_TYPE),
        )
        return RowCounts.from_rows(Table(("column", "text"), columns), chunk.first_row)

    chunks = chunks.map_parts(predict_chunk)
    columns, texts = chunks.map_sum(list_suggestions).merge_duplicates().table.columns
    extended = encode_cell_texts(vocabulary, columns.to_numpy(), texts.to_numpy(False))[0]
    return chunks, replace(encoding, vocabulary=extended)
