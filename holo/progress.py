"""Time and memory accounting by stage, with optional progress bars."""

import ctypes
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskID, TaskProgressColumn, TimeElapsedColumn

PROGRESS_LINE_INTERVAL_SECONDS = 10  # between progress lines, when stderr cannot show bars
PROGRESS_LINES_ENV_VAR = "HOLO_PROGRESS_LINES"  # if set, every step prints a line
_M_ARENA_MAX = -8  # the parameter of glibc's mallopt
_CORES_PER_ARENA = 4
_MEMORY_RELEASE_MIN_SECONDS = 2.5  # free memory is returned to the OS after a stage that takes longer
logger = logging.getLogger(__name__)


def get_peak_memory_mb() -> int | None:
    """Return the peak resident memory of this process, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    return maxrss_to_megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def maxrss_to_megabytes(maxrss: int) -> int:
    """Convert `ru_maxrss`, which is in bytes on macOS and in KiB on Linux."""
    return maxrss >> (20 if sys.platform == "darwin" else 10)


def share_freed_memory() -> None:
    """Let the process's threads and Arrow reuse each other's freed memory. Call it before importing Arrow.

    By default each thread has its own glibc arena, and Arrow its own pool, and all of them retain memory.
    """
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.mallopt(_M_ARENA_MAX, max((os.cpu_count() or 1) // _CORES_PER_ARENA, 1))
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _release_memory() -> None:
    """Return free memory to the OS. glibc retains it per thread, so the stages' peaks would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class StageTracker:
    """Accumulates the time and memory of named stages. If `visible`, shows the running ones on stderr."""

    def __init__(self, visible: bool = False) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.cpu_seconds: dict[str, float] = defaultdict(float)
        self.peak_mb: dict[str, int | None] = {}  # the peak of the process at the end of each stage
        console = Console(stderr=True)
        is_interactive = bool(find_spec("ipywidgets")) if console.is_jupyter else console.is_interactive
        columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (visible and is_interactive),
        )
        self._prints_lines = visible and not is_interactive
        self._line_interval_seconds = (
            0 if os.environ.get(PROGRESS_LINES_ENV_VAR) else PROGRESS_LINE_INTERVAL_SECONDS
        )
        self._start_time = self._last_line_time = time.perf_counter()

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start, cpu_start, initial_peak = time.perf_counter(), time.process_time(), get_peak_memory_mb()
        with self._show_bar(name, None):
            yield
        if time.perf_counter() - start > _MEMORY_RELEASE_MIN_SECONDS:
            _release_memory()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        self.seconds[name] += seconds
        self.cpu_seconds[name] += cpu_seconds
        if (peak := get_peak_memory_mb()) != initial_peak or name not in self.peak_mb:
            self.peak_mb[name] = peak
        logger.debug("%s: %.3f s, %.3f CPU s, peak %s MB", name, seconds, cpu_seconds, self.peak_mb[name])

    def time_iterator[Step](self, name: str, steps: Iterator[Step]) -> Iterator[Step]:
        """Yield `steps`, and count the time to produce them, but not to consume them, as stage `name`."""
        while True:
            with self.time_stage(name):
                next_steps = list(islice(steps, 1))
            if not next_steps:
                return
            yield next_steps.pop()

    def track_progress[Step](self, name: str, steps: Iterable[Step]) -> Iterator[Step]:
        with self._show_bar(name, len(steps) if isinstance(steps, Sized) else None) as task:
            for step in steps:
                yield step
                self._bars.advance(task)
                self._print_progress_line()

    @contextmanager
    def _show_bar(self, name: str, total: int | None) -> Iterator[TaskID]:
        task = self._bars.add_task(name, total=total)
        self._bars.start()
        self._print_progress_line()
        try:
            yield task
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()

    def _print_progress_line(self) -> None:
        now = time.perf_counter()
        if self._prints_lines and now - self._last_line_time >= self._line_interval_seconds:
            self._last_line_time = now
            descriptions = map(_format_task, self._bars.tasks)
            print(f"{now - self._start_time:.0f} s: {', '.join(descriptions)}", file=sys.stderr)


def _format_task(task: Task) -> str:
    if task.total:
        return f"{task.description} {task.completed}/{task.total}"
    return f"{task.description} {task.completed}" if task.completed else task.description
