"""The `PairScorer` protocol, its registry, and the loading of a user's matching components."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from holo.errors import InputError
from holo.matching.agreement import AgreementScore
from holo.matching.blocking import Blocker
from holo.matching.column_types import COMPARISONS, Comparison
from holo.matching.comparisons import ComparisonVectors
from holo.matching.constraints import NO_CONSTRAINTS, MatchConstraints
from holo.matching.fellegi_sunter import BINS_PER_FIELD, FellegiSunterScorer, FieldWeights, MatchModel
from holo.matching.fitting import MatcherFit, fit_fellegi_sunter, refit_with_labels, resolve_cardinality
from holo.matching.records import MatchLabels, Records
from holo.matching.settings import DEFAULT_SCORER, MatchSettings
from holo.progress import StageTracker
from holo.registry import Registry, import_object, split_names

_MAX_LOG_ODDS = 100.0  # replaces infinite log odds


@dataclass(frozen=True)
class ScorerTrainingData:
    """The input of `PairScorer.fit`. `candidates` are the blocked pairs, and `labels` may be empty."""

    records: Records
    candidates: ComparisonVectors
    labels: MatchLabels
    settings: MatchSettings
    constraints: MatchConstraints = NO_CONSTRAINTS

    @cached_property
    def labelled_pairs(self) -> ComparisonVectors:
        """The comparison vectors of the pairs in `labels`, in the same order."""
        return self.candidates.reindex_pairs(self.records, self.labels.pairs)

    def build_fit(self, parameters: Mapping[str, Tensor]) -> MatcherFit:
        """Score the candidates and the labelled pairs with the selected scorer and its fitted `parameters`.

        `parameters` is saved in the model file, so it must hold all that `predict_log_odds` needs.
        """
        records, scorer_name = self.records, self.settings.weighing.scorer
        for name, parameter in parameters.items():
            if not isinstance(name, str) or not isinstance(parameter, Tensor):
                raise InputError(
                    f"The parameters of the pair scorer {scorer_name!r} must map strings to tensors, "
                    f"but {name!r} maps to a {type(parameter).__name__}."
                )
        entity_fractions = torch.ones(len(records), device=records.device)
        model = MatchModel(
            _create_zero_weights(records),
            entity_fractions,
            resolve_cardinality(AgreementScore(records, entity_fractions), self.candidates, self.settings),
            scorer_name=scorer_name,
            parameters={
                name: parameter.detach().to(records.device) for name, parameter in parameters.items()
            },
        )
        scorer = FittedScorer(model, records)
        fit = MatcherFit(scorer, self.candidates, scorer.predict_log_odds(self.candidates)).add_pairs(
            self.labels.pairs
        )
        # Active learning samples from this posterior. Its mean is not applied to the scorer's output.
        return replace(
            fit, correction_posterior=refit_with_labels(fit, self.labels, self.settings).correction_posterior
        )


@dataclass(frozen=True)
class FittedScorer(FellegiSunterScorer):
    """A fitted model and the records to score. It delegates to the pair scorer that the model names."""

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The tensors that were passed to `ScorerTrainingData.build_fit`."""
        return self.model.parameters

    @cached_property
    def pair_scorer(self) -> "PairScorer":
        return PAIR_SCORERS.get_class(self.model.scorer_name)()

    def predict_log_odds(self, vectors: ComparisonVectors) -> Tensor:
        log_odds = self.pair_scorer.predict_log_odds(self, vectors)
        if not isinstance(log_odds, Tensor) or log_odds.shape != (len(vectors),) or log_odds.isnan().any():
            raise InputError(
                f"predict_log_odds of the pair scorer {self.model.scorer_name!r} must return a tensor "
                f"of shape ({len(vectors)},) without NaN. The similarity of a missing value is NaN."
            )
        return (
            log_odds.detach()
            .to(self.records.device, torch.float)
            .nan_to_num(0, _MAX_LOG_ODDS, -_MAX_LOG_ODDS)
        )

    def compute_contributions(self, vectors: ComparisonVectors) -> Tensor:
        """Without `explain_log_odds`, the scorer's log odds are attributed to the whole record."""
        if explain_log_odds := getattr(self.pair_scorer, "explain_log_odds", None):
            return explain_log_odds(self, vectors)
        return torch.nn.functional.pad(
            self.predict_log_odds(vectors)[:, None], (len(self.records.encoded_fields), 1)
        )


class PairScorer(Protocol):
    """A model of the log odds that two records match. Instances are stateless and take no arguments.

    A scorer may also define `explain_log_odds(fitted, pairs)`. It returns the additive terms of the log odds
    as `[pairs, fields + 2]`: one for each field, one for the whole record, and the prior.
    """

    name: ClassVar[str]  # the value of `weighing.scorer`, and all that a model file stores of the class

    def fit(self, data: ScorerTrainingData) -> MatcherFit:
        """Fit the model, and return `data.build_fit(parameters)` for its named tensors."""

    def predict_log_odds(self, fitted: FittedScorer, pairs: ComparisonVectors) -> Tensor:
        """Return `[pairs]` log odds. The result for a pair must not depend on the other pairs.

        `pairs.similarities` is `[pairs, fields]` in half precision, with NaN for a missing value.
        """


PAIR_SCORERS = Registry[PairScorer]("pair scorer", "weighing.custom")


@PAIR_SCORERS.register_class
class DefaultPairScorer:
    """The Fellegi-Sunter model with term frequencies, column roles, self-training and labels."""

    name = DEFAULT_SCORER

    def fit(self, data: ScorerTrainingData) -> MatcherFit:
        return fit_fellegi_sunter(data.records, data.candidates, data.labels, data.constraints, data.settings)

    def predict_log_odds(self, fitted: FittedScorer, pairs: ComparisonVectors) -> Tensor:
        return FellegiSunterScorer(fitted.model, fitted.records, fitted.prior_offset).predict_log_odds(pairs)

    def explain_log_odds(self, fitted: FittedScorer, pairs: ComparisonVectors) -> Tensor:
        return FellegiSunterScorer(fitted.model, fitted.records, fitted.prior_offset).compute_contributions(
            pairs
        )


def fit_matcher(
    records: Records,
    labels: MatchLabels,
    constraints: MatchConstraints,
    settings: MatchSettings,
    stages: StageTracker,
) -> MatcherFit:
    """Block and compare `records`, and fit the pair scorer that `weighing.scorer` names."""
    scorer = PAIR_SCORERS.get_class(settings.weighing.scorer)()
    with stages.time_stage("block"):
        candidates = Blocker(records, settings.blocking, settings.seed).generate_candidates()
        candidates = constraints.add_required_pairs(candidates, records.right_offset)
    with stages.time_stage("compare"):
        vectors = ComparisonVectors.from_pairs(records, candidates)
    with stages.time_stage("weigh"):
        fit = scorer.fit(ScorerTrainingData(records, vectors, labels, settings, constraints))
        if not isinstance(fit, MatcherFit):
            raise InputError(
                f"fit of the pair scorer {scorer.name!r} must return data.build_fit(parameters)."
            )
        if fit.model.scorer_name != scorer.name:  # the scorer inherits `fit` from another one
            fitted = FittedScorer(replace(fit.model, scorer_name=scorer.name), records)
            fit = replace(fit, scorer=fitted, logits=fitted.predict_log_odds(fit.comparison_vectors))
    return fit


def register_components(import_paths: str) -> list[str]:
    """Register the comparisons and pair scorers at `import_paths`, and return the comparisons' names.

    This imports modules, so `import_paths` must come from the user and never from a model file.
    """
    comparison_names = []
    for import_path in split_names(import_paths):
        component = import_object(import_path, "comparison or pair scorer")
        if Comparison in getattr(component, "__mro__", ()):
            comparison_names.append(COMPARISONS.register_class(component).name)
        elif hasattr(component, "fit") and hasattr(component, "predict_log_odds"):
            PAIR_SCORERS.register_class(component)
        else:
            raise InputError(
                f"weighing.custom names {import_path!r}, which is neither a subclass of Comparison "
                "nor a class with the methods fit and predict_log_odds."
            )
    return comparison_names


def _create_zero_weights(records: Records) -> FieldWeights:
    """Return Fellegi-Sunter weights that give every pair log odds of 0."""
    field_count = len(records.encoded_fields)
    shapes = (
        (field_count, BINS_PER_FIELD),
        (field_count,),
        (field_count * BINS_PER_FIELD, field_count * BINS_PER_FIELD),
    )
    log_bayes_factors, exact_match_log_m, discounts = (
        torch.zeros(shape, device=records.device) for shape in shapes
    )
    return FieldWeights(log_bayes_factors, exact_match_log_m, discounts, 0.0)
