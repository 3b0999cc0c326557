"""Results of pure functions that a second process computes while this one imports torch.

The worker guesses the arguments, and sends their fingerprint with each result. If the fingerprint differs, or
the worker fails, the caller computes the result itself. So the worker never changes a result or an error.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

Computation = tuple[str, str, Callable[[], Any]]  # name, fingerprint of the arguments, function


class _Worker:
    """A thread empties the pipe, so that the process can exit and free its memory once it is done."""

    def __init__(self, module_name: str, argument: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module_name, argument],  # -P: no module from the working directory
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.messages = SimpleQueue[bytes]()  # pickles, and then an empty message
        self.reader = Thread(target=self._read_messages, daemon=True)
        self.reader.start()

    def _read_messages(self) -> None:
        assert self.process.stdout
        # Each message is pickled twice, so that this thread imports nothing.
        with self.process.stdout as stream, suppress(Exception):  # at the end, or at a corrupted pickle
            while True:
                self.messages.put(pickle.load(stream))
        self.messages.put(b"")


_workers: list[_Worker] = []  # at most one


def start_worker(module_name: str, argument: str) -> None:
    """Run the module `module_name`, which must call `send_results`, with this process's import path."""
    stop_worker()
    with suppress(OSError, ValueError, RuntimeError):  # no process or thread is available
        _workers.append(_Worker(module_name, argument))
        atexit.register(stop_worker)


def stop_worker() -> None:
    while _workers:
        worker = _workers.pop()
        worker.process.kill()
        worker.process.wait()
        worker.reader.join()


def send_results(computations: Iterable[Computation]) -> None:
    """In the worker, write the header and then the result of each computation to standard output."""

    def write_message(value: Any) -> None:
        pickle.dump(pickle.dumps(value), sys.stdout.buffer)
        sys.stdout.buffer.flush()

    for name, fingerprint, compute_result in computations:
        write_message((name, fingerprint))
        write_message(compute_result())


def receive_result(name: str, compute_fingerprint: Callable[[], str] = str) -> Any:
    """Wait for the worker's next result. Return None unless it has this name and fingerprint."""
    if not _workers:
        return None
    expected_header, messages = (name, compute_fingerprint()), _workers[0].messages
    with suppress(Exception):  # the empty message raises EOFError, and a corrupted one any exception
        if pickle.loads(messages.get()) == expected_header:
            return pickle.loads(messages.get())
    stop_worker()
    return None
