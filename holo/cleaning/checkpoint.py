"""A fitted cleaning model, with everything that scoring needs. It is the content of model.holo."""

from dataclasses import dataclass, field, replace

import pandas as pd
from torch import Tensor

from holo.cleaning.options import IMPORT_PATH_SETTINGS, CleaningSettings
from holo.detection.pipeline import DetectionModel
from holo.inference.model import CleaningModel
from holo.io.columns import ColumnOptions
from holo.normalization.normalizer import Normalizer
from holo.repair.constraints import ConstraintModel
from holo.repair.risk import RiskModel
from holo.rules.related import RelatedTables
from holo.supervision.inputs import append_context_columns
from holo.supervision.preprocessing import Supervision
from holo.table.table import Table


@dataclass(frozen=True)
class CleaningCheckpoint:
    model: CleaningModel
    settings: CleaningSettings
    column_options: ColumnOptions
    column_names: tuple[str, ...]  # of the training table, including key and ignored columns
    rules_text: str  # the content of rules.txt
    baseline_rates: dict[str, Tensor]  # by drift measure, the [columns] rates of the training table
    supervision: Supervision = field(default_factory=Supervision)
    detection_model: DetectionModel | None = None  # None for a model file of format 1
    risk_model: RiskModel | None = None  # None for a model file of format 1 or 2
    normalizer: Normalizer | None = None  # None for a model file of format 1 to 3
    constraints: ConstraintModel = field(default_factory=ConstraintModel)

    @property
    def rule_lines(self) -> list[str]:
        """The lines of `rules_text` after its header comment."""
        return self.rules_text.split("\n")[1:-1]

    @property
    def modelled_names(self) -> tuple[str, ...]:
        """The columns that a scored table must have."""
        return tuple(
            name
            for name in self.model.vocabulary.column_names
            if name not in self.supervision.context_columns
        )

    @property
    def source_accuracy(self) -> pd.DataFrame:
        """The [sources, attributes] fraction of correct claims. Empty if the model has no source model."""
        vocabulary, source_model = self.model.vocabulary, self.model.source_model
        if source_model is None:
            return pd.DataFrame()
        sources = pd.Index(
            vocabulary.texts[source_model.source_codes.cpu().numpy()],
            name=vocabulary.column_names[source_model.source_column],
        )
        accuracy = pd.DataFrame(
            source_model.accuracy[:-1].double().cpu().numpy(), sources, list(vocabulary.column_names)
        )
        return accuracy.loc[:, source_model.is_attribute.cpu().numpy()]

    def build_model_input(self, table: Table) -> Table:
        """Select the modelled columns of `table`, and append the context columns."""
        return append_context_columns(
            table.select_columns(self.modelled_names),
            self.supervision.references,
            self.constraints.lookup_context_columns(table),
            self.supervision.context_columns,
        )

    def with_related(self, related: RelatedTables) -> "CleaningCheckpoint":
        """Return a copy whose foreign keys reference the current rows of the tables in `related`."""
        return replace(self, constraints=self.constraints.with_related(related))

    def remove_import_paths(self) -> "CleaningCheckpoint":
        """Return a copy whose settings are portable: any device, and components by name alone."""
        overrides = {
            "device": "auto",
            "realizer.error_types": ",".join(self.model.realizer.error_type_names),
            "intension.features": ",".join(self.model.feature_names),
            **dict.fromkeys(IMPORT_PATH_SETTINGS, ""),
        }
        return replace(self, settings=self.settings.with_overrides(overrides))
