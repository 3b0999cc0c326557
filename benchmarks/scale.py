"""Wall time, CPU time and peak memory of every feature, through each interface, by size and shape.

python benchmarks/scale.py --feature clean --feature score --shape flights --rows 100000
"""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer
from typing import Annotated

import typer
from shapes import SHAPES

from holo.progress import maxrss_to_megabytes

HERE = Path(__file__).resolve().parent
FEATURES = ("clean", "score", "discover", "check", "dedupe", "link", "join", "consensus", "query")
INTERFACES = ("command", "python", "hydra")
SIZES = (1_000, 100_000, 1_000_000)
IN_HYDRA = ("clean", "score", "dedupe", "link")
Arguments = list[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: int
    stages: dict[str, "Cost"] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.seconds:.1f} / {self.cpu_seconds:.1f} / {self.peak_mb}"


class Failure(Exception):
    pass


def measure(arguments: Arguments, out: Path, limit: float) -> Cost:
    """Run Python with these arguments. It has succeeded if it writes summary.json into `out`."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    log, summary, start = out.with_suffix(".log"), out / "summary.json", time.perf_counter()
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=HERE.parent, stdout=subprocess.DEVNULL, stderr=file
        )
    (alarm := Timer(limit, process.kill)).start()
    try:
        _, process.returncode, usage = os.wait4(process.pid, 0)
    finally:
        alarm.cancel()
    if (seconds := time.perf_counter() - start) >= limit:
        raise Failure(f"stopped after {limit:g} s")
    if not summary.exists():
        raise Failure(["killed", *log.read_text().splitlines()][-1])
    said = json.loads(summary.read_bytes())
    stages = {
        name: Cost(wall, said["cpu_seconds"][name], said["peak_mb"][name])
        for name, wall in said["seconds"].items()
    }
    return Cost(seconds, usage.ru_utime + usage.ru_stime, maxrss_to_megabytes(usage.ru_maxrss), stages)


@dataclass
class Case:
    """The tables of one shape and size. They are made by another process, so that this one stays small."""

    shape: str
    rows: int
    scratch: Path
    model_rows: int
    limit: float

    @cached_property
    def folder(self) -> Path:
        folder = self.scratch / f"{self.shape}-{self.rows}"
        making: Arguments = [sys.executable, HERE / "shapes.py", self.shape, str(self.rows), folder]
        if not (folder / "rules.txt").exists() and subprocess.run(making, check=False).returncode:
            raise typer.Exit(2)
        return folder

    @cached_property
    def unit(self) -> Cost:
        return self.run("unit", "python")

    def run(self, feature: str, interface: str) -> Cost:
        out = self.folder / f"{feature}-{interface}"
        arguments = {"command": self._command, "python": self._python, "hydra": self._hydra}[interface]
        cost = measure(arguments(feature, out), out, self.limit)
        # The unit leaves out the imports, and a query in Python the cleaning that must precede it.
        return cost.stages["call"] if interface == "python" and feature in ("unit", "query") else cost

    def _cleaned(self) -> Path:
        if not (self.folder / "clean-command/model.holo").exists():
            self.run("clean", "command")
        return self.folder / "clean-command"

    def _model(self) -> Path:
        """Fitted on evenly spaced rows, if the table has more than `model_rows`. A row is one line."""
        if self.rows <= self.model_rows:
            return self._cleaned() / "model.holo"
        out = self.folder / f"sample-{self.model_rows}"
        if not (out / "model.holo").exists():
            with (
                (self.folder / "dirty.csv").open("rb") as lines,
                out.with_suffix(".csv").open("wb") as sample,
            ):
                sample.writelines(islice(lines, 0, None, math.ceil(self.rows / self.model_rows)))
            fitting: Arguments = ["-m", "holo", "clean", out.with_suffix(".csv"), *self._key, "--out", out]
            measure(fitting, out, self.limit)
        return out / "model.holo"

    @property
    def _key(self) -> list[str]:
        key = SHAPES[self.shape].key
        return ["--key", key] if key else []

    def _command(self, feature: str, out: Path) -> Arguments:
        folder, shape = self.folder, SHAPES[self.shape]
        table, key = folder / "dirty.csv", self._key
        given: Arguments
        match feature:
            case "score":
                given = [self._model(), table]
            case "check":
                given = [table, "--rules", folder / "rules.txt", *key]
            case "link":
                given = [folder / "left.csv", folder / "right.csv", *key]
            case "join":
                given = [table, "--on", shape.condition]
            case "consensus":
                given = [folder / "answers.csv"]
            case "query":
                given = [self._cleaned(), shape.query]
            case _:
                given = [table, *key]
        return ["-m", "holo", feature, *given, "--out", out]

    def _python(self, feature: str, out: Path) -> Arguments:
        shape, model = SHAPES[self.shape], str(self._model()) if feature == "score" else None
        task = {"key": shape.key, "condition": shape.condition, "query": shape.query, "model": model}
        return [HERE / "scale_calls.py", feature, self.folder, out, json.dumps(task)]

    def _hydra(self, feature: str, out: Path) -> Arguments:
        paths = {"tracking.folder": self.scratch / "runs", "hydra.run.dir": out}
        if not paths["tracking.folder"].exists():  # creating the MLflow store takes seconds, but only once
            measure(["train.py", "experiment=quick", *_overrides(paths)], out, self.limit)
        paths["data.path"] = self.folder / ("left.csv" if feature == "link" else "dirty.csv")
        given = [f"data.key={SHAPES[self.shape].key or 'null'}", "data.rules=null", "data.truth=null"]
        if feature == "score":
            paths["checkpoint"] = self._model()
        else:
            given.append(f"data.task={feature}")
        if feature == "link":
            paths["data.right"] = self.folder / "right.csv"
        return ["evaluate.py" if feature == "score" else "train.py", *given, *_overrides(paths)]


def _overrides(paths: dict[str, Path]) -> list[str]:
    return [f"{name}='{path}'" for name, path in paths.items()]


def _chosen(given: list[str] | None, known: Sequence[str]) -> Sequence[str]:
    if unknown := set(given or ()) - set(known):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)}.")
    return given or known


def main(
    feature: Annotated[list[str] | None, typer.Option(help=", ".join(FEATURES))] = None,
    interface: Annotated[list[str] | None, typer.Option(help=", ".join(INTERFACES))] = None,
    shape: Annotated[list[str] | None, typer.Option(help=", ".join(SHAPES))] = None,
    rows: Annotated[list[int] | None, typer.Option(help=", ".join(map(str, SIZES)))] = None,
    model_rows: Annotated[int, typer.Option(help="The most rows to fit the model of score on.")] = 100_000,
    limit: Annotated[float, typer.Option(help="Seconds after which a run is stopped.")] = 1800,
    keep: Annotated[Path | None, typer.Option(help="Keep tables, results and costs.jsonl here.")] = None,
) -> None:
    """Print a Markdown table. The first four options may be repeated, and each is all if left out."""
    ways = list(product(_chosen(feature, FEATURES), _chosen(interface, INTERFACES)))
    cases = list(product(rows or SIZES, _chosen(shape, list(SHAPES))))
    print("Costs are wall seconds / CPU seconds / peak MB.\n")
    print(f"| Shape | Rows | Feature | Through | Cost | Units | Stages |\n|{'---|' * 7}")
    with TemporaryDirectory() as temporary:
        scratch = (keep or Path(temporary)).resolve()
        for size, name in cases:
            case = Case(name, size, scratch, model_rows, limit)
            print(f"| {name} | {size:,} | read and write | pandas | {case.unit} | 1 | |", flush=True)
            for what, through in ways:
                if through != "hydra" or what in IN_HYDRA:
                    print(
                        f"| {name} | {size:,} | {what} | {through} | {_report(case, what, through)} |",
                        flush=True,
                    )


def _report(case: Case, feature: str, interface: str) -> str:
    try:
        cost = case.run(feature, interface)
    except Failure as failure:
        return f"| | {failure}"
    with (case.scratch / "costs.jsonl").open("a") as file:
        named = {"shape": case.shape, "rows": case.rows, "feature": feature, "interface": interface}
        print(json.dumps(named | asdict(cost) | {"unit": asdict(case.unit)}), file=file)
    stages = "; ".join(f"{name} {each}" for name, each in cost.stages.items())
    return f"{cost} | {cost.seconds / case.unit.seconds:,.1f} | {stages}"


if __name__ == "__main__":
    typer.run(main)
