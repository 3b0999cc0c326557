"""Measure what a sentence encoder adds to matching as a comparison.

python benchmarks/matching_encoder.py DIRECTORY MODEL_DIRECTORY

DIRECTORY contains abt_buy, amazon_google and affiliations. Only their first column is matched.
It needs sentence-transformers.
"""

from pathlib import Path

import pandas as pd
import torch
import typer
from sentence_transformers import SentenceTransformer
from torch import Tensor

import holo
from holo.evaluation.pair_metrics import compute_cluster_metrics
from holo.matching.builtin_types import TextComparison
from holo.matching.column_types import COMPARISONS, ColumnValues

UNRELATED_COSINE = 0.3  # of the embeddings of two unrelated texts; it maps to similarity 0


def register_encoder_comparisons(model_directory: Path) -> None:
    """Register `embedding`, the cosine of embeddings, and `blend`, its mean with the text similarity."""
    model, embeddings = SentenceTransformer(str(model_directory)), dict[tuple[str, ...], Tensor]()

    class EmbeddingComparison(TextComparison):
        name, embedding_weight = "embedding", 1.0

        def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
            if (texts := tuple(column.values)) not in embeddings:
                embeddings[texts] = model.encode(
                    list(texts), convert_to_tensor=True, normalize_embeddings=True
                )
            cosines = (embeddings[texts][left_codes] * embeddings[texts][right_codes]).sum(1)
            return torch.lerp(
                super().compute_similarity(column, left_codes, right_codes),
                (cosines - UNRELATED_COSINE) / (1 - UNRELATED_COSINE),
                self.embedding_weight,
            )

    class BlendComparison(EmbeddingComparison):
        name, embedding_weight = "blend", 0.5

    COMPARISONS.register_class(EmbeddingComparison)
    COMPARISONS.register_class(BlendComparison)


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False, index_col=0).iloc[:, :1]


def compute_pair_f1(directory: Path, column_type: str) -> float:
    if (directory / "records.csv").exists():
        records, truth = read_table(directory / "records.csv"), read_table(directory / "clusters.csv")
        result = holo.dedupe(records, types={records.columns[0]: column_type}, progress=False)
        true_clusters = truth.loc[records.index].iloc[:, 0].to_numpy()
        return compute_cluster_metrics(result.clusters["cluster"].to_numpy(), true_clusters)["pair_f1"]
    left, right = (read_table(directory / f"{side}.csv") for side in ("left", "right"))
    matches = holo.link(left, right, types={left.columns[0]: column_type}, progress=False).matches
    predicted = set(
        zip(
            left.index[matches["left_row"]].astype(str),
            right.index[matches["right_row"]].astype(str),
            strict=True,
        )
    )
    expected = set(pd.read_csv(directory / "matches.csv", dtype=str).itertuples(index=False, name=None))
    return 2 * len(predicted & expected) / (len(predicted) + len(expected))


def main(directory: Path, model_directory: Path) -> None:
    """Print a Markdown table of pair F1."""
    register_encoder_comparisons(model_directory)
    print("| Table | No encoder | Comparison | Half of the comparison |\n|---|---|---|---|")
    for name in ("abt_buy", "amazon_google", "affiliations"):
        scores = (
            f"{compute_pair_f1(directory / name, column_type):.3f}"
            for column_type in ("text", "embedding", "blend")
        )
        print(f"| {name} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
