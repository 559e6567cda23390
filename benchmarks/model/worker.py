"""A process for each job, so that all compile at once and a fault on the GPU costs one figure."""

import contextlib
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.model.jobs import Job, Outcome

TURN_TIMEOUT_S = 120.0


def _work(job: Job, parent: Connection) -> None:
    """Sends None when it is ready, and its outcome after it is told to go. A failure ends either early."""
    try:
        from benchmarks.model import measure

        measure.rehearse(job)
        parent.send(None)
        parent.recv()
        parent.send(measure.measure(job))
    except Exception as error:  # Peers are foreign code, and one that breaks must not end the run.
        traceback.print_exc()
        parent.send(Outcome(error=f"{type(error).__name__}: {error}"))


class Worker:
    def __init__(self, job: Job) -> None:
        # The workers are parallel already.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        # A forked process shares the imports, but cannot use CUDA if one of them has touched it.
        context: Any = multiprocessing.get_context("spawn" if job.device == "cuda" else "forkserver")
        context.set_forkserver_preload(["benchmarks.model.measure", "benchmarks.model.hugging_face"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.failure: Outcome | None = None

    def await_rehearsal(self, deadline: float) -> None:
        self.failure = self._receive(deadline, "compiling")
        if self.failure:
            self._stop()

    def take_turn(self) -> Outcome:
        if self.failure:
            return self.failure
        with contextlib.suppress(BrokenPipeError):  # Receiving then says how it ended.
            self.pipe.send(None)
        outcome = self._receive(time.monotonic() + TURN_TIMEOUT_S, "running")
        self._stop()
        return outcome

    def _receive(self, deadline: float, doing: str) -> Any:
        if not self.pipe.poll(max(0.0, deadline - time.monotonic())):
            return Outcome(error=f"out of time while {doing}")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            return Outcome(error=f"its process ended with status {self.process.exitcode} while {doing}")

    def _stop(self) -> None:
        """The next turn needs the memory, and an orderly exit takes seconds."""
        self.process.kill()
        self.process.join()
