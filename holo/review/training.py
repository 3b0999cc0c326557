"""Retraining in a subprocess."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from threading import Thread
from typing import Any

from holo.progress import PROGRESS_LINES_ENV_VAR

_SHUTDOWN_TIMEOUT_SECONDS = 5  # between interrupting a run and killing it


class TrainingProcess:
    """Runs the replay command of a review in a subprocess and tracks its progress."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._stderr_tail: deque[str] = deque(maxlen=1)
        self._start_time, self._was_stopped = time.monotonic(), False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "holo", *arguments],  # -P keeps the cwd off sys.path
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ
            | {PROGRESS_LINES_ENV_VAR: "1", "PYTHONIOENCODING": "utf-8", "TTY_INTERACTIVE": "0"},
            encoding="utf-8",
            errors="replace",
        )
        self._reader = Thread(target=self._read_stderr, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._reader.is_alive()

    def stop_process(self) -> None:
        """Interrupt the run, or kill it after a timeout. Outputs are atomic, so the last result is intact."""
        self._was_stopped |= self.is_running
        self._process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        self._reader.join(_SHUTDOWN_TIMEOUT_SECONDS)
        self._process.kill()
        self._reader.join()

    def get_status(self) -> dict[str, Any]:
        last_line = self._stderr_tail[-1] if self._stderr_tail else "0 s: start"
        if self.is_running:
            seconds = round(time.monotonic() - self._start_time)
            return {"status": "running", "seconds": seconds, "step": last_line.partition(" s: ")[2]}
        if not self._process.returncode:
            return {"status": "done"}
        if self._was_stopped:
            return {"status": "stopped"}
        signal_message = f"The run was killed by signal {-self._process.returncode}, possibly out of memory."
        return {
            "status": "failed",
            "error": signal_message if self._process.returncode < 0 else last_line.removeprefix("Error: "),
        }

    def _read_stderr(self) -> None:
        with self._process as process:
            for line in process.stderr or ():
                if line.strip():
                    self._stderr_tail.append(line.strip())
