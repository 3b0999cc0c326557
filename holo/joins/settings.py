"""Settings of `holo join` and `holo multijoin`."""

from dataclasses import dataclass, field

from holo.settings import RunSettings, choice_field, fraction_field, non_negative_field


@dataclass
class ApproximateSettings:
    enabled: bool = False
    """Use approximate vector search instead of the exact indexes. It can miss pairs."""
    embedding: str = choice_field("auto", "grams", "stringmap")
    """String embedding: `stringmap`, `grams`, or `auto` (`stringmap` for `edit`, otherwise `grams`)."""
    neighbours: int = 32
    """Initial number of nearest strings fetched for each row. Higher values increase recall."""
    probes: int = 16
    """FAISS inverted lists that each search reads. Higher values increase recall."""
    sample: int = 1000
    """Number of left rows that are also joined exactly, to estimate recall."""


@dataclass
class JoinSettings(RunSettings):
    blanks_match: bool = False
    """Compare blank cells as ordinary strings. By default they match nothing."""
    in_database: bool = True
    """Run the join in the database when possible. If false, read the tables and join them in memory."""
    max_pairs: int = 200_000_000
    """Maximum number of result pairs. The join fails early if a sample predicts more."""
    max_cells: int = 100_000_000
    """Maximum number of cells in a result that is returned as one DataFrame."""
    threads: int = non_negative_field(0)
    """Number of worker threads. 0 means one for each core, up to 8."""
    approximate: ApproximateSettings = field(default_factory=ApproximateSettings)
    """Settings of the approximate join."""


@dataclass
class MultijoinQuestionSettings:
    questions: int = 500
    """Maximum number of questions in one round."""
    budget: int = non_negative_field(0)
    """Maximum number of answered pairs over all rounds. 0 means no limit."""
    tolerance: float = non_negative_field(0.0)
    """Stop asking when the open candidates are expected to contain at most this many results."""
    min_probability: float = fraction_field(1.0)
    """Minimum probability of a result row. At 1, all its pairs must be confirmed."""
    ask_identical: bool = False
    """Also ask about pairs whose compared texts are identical. By default they match."""
    per_value: bool = False
    """Apply an answer to all pairs of rows that have the same compared texts."""
    max_edges: int = 10_000_000
    """Maximum number of pairs that satisfy the condition between two tables."""
    max_cells: int = 100_000_000
    """Maximum number of cells in the result."""


@dataclass
class MultijoinSettings(RunSettings):
    multijoin: MultijoinQuestionSettings = field(default_factory=MultijoinQuestionSettings)
    """The questions and the result of a join of several tables."""
