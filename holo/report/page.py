"""Rendering of a report as a single HTML page without external resources."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket, BytecodeCache
from markupsafe import Markup

from holo.io.base import TableSource
from holo.io.output_directory import write_atomically
from holo.io.precomputation import receive_result
from holo.report.text_diff import diff_texts, truncate_text

if TYPE_CHECKING:
    from holo.io.sources import TableLocation

REPORT_FILE_NAME = "report.html"
TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
MAX_REPORT_BYTES = 4_500_000
_MAX_LIST_ENTRIES = 300
COMPILED_TEMPLATES_RESULT = (
    "compiled_templates"  # the name of `compile_templates` in `holo.io.precomputation`
)


@dataclass(frozen=True, repr=False)
class Report:
    """An HTML report. Notebooks display it inline."""

    html: str

    def to_bytes(self) -> bytes:
        return self.html.encode(errors="replace")  # a file name may contain lone surrogates

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), self.to_bytes())

    def _repr_html_(self) -> str:
        # The iframe isolates the report's styles from the notebook's.
        style = "width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px"
        return (
            f'<iframe title="holo report" sandbox="allow-scripts" style="{style}" '
            f'srcdoc="{escape(self.html)}"></iframe>'
        )

    def __repr__(self) -> str:
        return "Report(write it to a file with .save(path))"


def render_report(template: str, build_context: Callable[[int], Mapping[str, Any]]) -> Report:
    """Render `template` with the variables that `build_context(max_entries)` returns.

    `max_entries` limits the length of each list, and is halved until the page fits in `MAX_REPORT_BYTES`.
    """
    max_entries = _MAX_LIST_ENTRIES
    while True:
        report = Report(
            _get_environment()
            .get_template(template)
            .render(build_context(max_entries), max_entries=max_entries)
        )
        if max_entries == 1 or len(report.to_bytes()) <= MAX_REPORT_BYTES:
            return report
        max_entries //= 2


def _format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, to one decimal, that is 0% or 100% only if it is exactly 0 or 1."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return "99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.1 else f"{fraction:.1%}".replace(".0%", "%")


def compile_templates(names: Iterable[str]) -> dict[str, bytes]:
    """Return the bytecode of the templates `names`, which `render_report` can receive from a worker."""
    for name in names:
        _get_environment().get_template(name)
    return _get_bytecode_cache().bytecode_by_key


@dataclass
class _MemoryBytecodeCache(BytecodeCache):
    bytecode_by_key: dict[str, bytes]

    def load_bytecode(self, bucket: Bucket) -> None:
        if bucket.key in self.bytecode_by_key:
            bucket.bytecode_from_string(self.bytecode_by_key[bucket.key])

    def dump_bytecode(self, bucket: Bucket) -> None:
        self.bytecode_by_key[bucket.key] = bucket.bytecode_to_string()


@cache
def _get_bytecode_cache() -> _MemoryBytecodeCache:
    return _MemoryBytecodeCache(receive_result(COMPILED_TEMPLATES_RESULT) or {})


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        bytecode_cache=_get_bytecode_cache(),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": _format_count,
        "format_number": "{:,}".format,
        "format_percent": _format_percent,
        "truncate_text": truncate_text,
    }
    theme, layout, script = (
        (TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8")
        for name in ("theme.css", "report.css", "report.js")
    )
    digest = b64encode(sha256(script.encode()).digest()).decode()
    environment.globals |= {"styles": Markup(theme + layout), "script": Markup(script), "script_hash": digest}
    environment.globals["diff_texts"] = diff_texts
    return environment


def build_report_title(location: "TableLocation", source: TableSource) -> str:
    """Return a title without directory or server names, because reports are shared."""
    parts = Path(source.display_name).name if location.files else None, location.sheet, location.table
    return " · ".join(filter(None, parts)) or "Query"
