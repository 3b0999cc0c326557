"""AutoFD (Zhang, Guo and Rekatsinas, 2020): learn a graph over columns from the agreement of row pairs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from holo.discovery.hyperparameters import AutoFDHyperparameters
from holo.table.vocabulary import NULL_CODE


@dataclass(frozen=True)
class ColumnGraph:
    """A linear structural equation model over the agreement indicators of the columns."""

    correlation: Tensor  # [columns, columns]
    edge_weights: Tensor  # [parent, child]: the parent's coefficient in the child's equation

    def rank_related_columns(self, column: int, max_count: int) -> list[int]:
        """Return up to `max_count` other columns, by descending absolute correlation plus edge weight."""
        edge_strengths = self.edge_weights[column].abs() + self.edge_weights[:, column].abs()
        order = (self.correlation[column].abs() + edge_strengths).argsort(descending=True, stable=True)
        return order[order != column][:max_count].tolist()

    def get_topological_order(self, min_edge_weight: float) -> list[int]:
        """Return the columns with parents before their children, ignoring edges up to `min_edge_weight`."""
        has_edge = self.edge_weights.abs() > min_edge_weight
        depths = self.edge_weights.new_zeros(len(self.edge_weights))
        while (new_depths := ((depths[:, None] + 1) * has_edge).amax(0)).ne(depths).any():
            depths = new_depths
        return depths.argsort(stable=True).tolist()


def fit_autofd(codes: Tensor, sparsity: float, params: AutoFDHyperparameters) -> ColumnGraph:
    """Fit the graph to `[rows, columns]` codes in random row order. `sparsity` is the L1 penalty."""
    correlation = compute_agreement_correlation(codes, params)
    return ColumnGraph(
        correlation.float(), factorize_precision(fit_graphical_lasso(correlation, sparsity, params)).float()
    )


def compute_agreement_correlation(codes: Tensor, params: AutoFDHyperparameters) -> Tensor:
    """Return the `[columns, columns]` correlation of the indicators "both rows have the same value".

    The row pairs are neighbours in the sort order of each column in turn.
    """
    column_count = codes.shape[1]
    pair_count = max(params.max_agreement_cells // column_count**2, params.min_pairs_per_column)
    covariance = codes.new_zeros((column_count, column_count), dtype=torch.float64)
    for column in range(column_count if len(codes) > 1 else 0):
        order = codes[:, column].argsort(stable=True)
        stride = max(len(codes) // pair_count, 1)
        left_rows, right_rows = codes[order[:-1:stride]], codes[order[1::stride]]
        agreements = ((left_rows == right_rows) & (left_rows != NULL_CODE)).float()
        agreements -= agreements.mean(0)  # per sort order, or sorting would look like a dependency
        covariance += agreements.T @ agreements
    deviations = covariance.diagonal().sqrt().clamp(min=1e-9)
    return (covariance / deviations / deviations[:, None]).fill_diagonal_(1)


def fit_graphical_lasso(correlation: Tensor, sparsity: float, params: AutoFDHyperparameters) -> Tensor:
    """Estimate the precision matrix by ADMM, with an L1 penalty of `sparsity` off the diagonal."""
    sparse = torch.eye(len(correlation), dtype=correlation.dtype, device=correlation.device)
    penalty, dual, rho = sparsity * (1 - sparse), torch.zeros_like(sparse), params.admm_step_size
    tolerance = params.admm_tolerance
    for _ in range(params.max_admm_iterations):
        eigenvalues, eigenvectors = torch.linalg.eigh(rho * (sparse - dual) - correlation)
        dense = (
            eigenvectors * ((eigenvalues + (eigenvalues**2 + 4 * rho).sqrt()) / (2 * rho)) @ eigenvectors.T
        )
        shifted, previous = dense + dual, sparse
        sparse = shifted.sign() * (shifted.abs() - penalty / rho).clamp(min=0)
        dual = shifted - sparse
        if (dense - sparse).abs().max() < tolerance and (sparse - previous).abs().max() < tolerance:
            break
    return sparse


def factorize_precision(precision: Tensor) -> Tensor:
    """Return B in `precision = (I - B) D (I - B)ᵀ`, taking the least connected columns as children first."""
    order = (precision != 0).sum(0).argsort(stable=True)
    identity = torch.eye(len(order), dtype=precision.dtype, device=precision.device)
    # ADMM stops before the optimum, so the smallest eigenvalue can be slightly negative.
    jitter = (1e-6 - torch.linalg.eigvalsh(precision)[0]).clamp(min=0)
    lower = torch.linalg.cholesky(precision[order][:, order] + jitter * identity)
    inverse_order = order.argsort()
    return (identity - lower / lower.diagonal())[inverse_order][:, inverse_order]
