"""A process for each job, so that all compile at once and a fault on the GPU costs one row."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import IO, Any

from benchmarks.model.jobs import Job


def _serve(job: Job, parent: Connection) -> None:
    """Runs the stages that the parent names, and answers each with a result or an error."""
    try:
        from benchmarks.model.contest import Contest

        contest = Contest(job)
        while True:
            parent.send((getattr(contest, parent.recv())(), None))
    except Exception as error:
        traceback.print_exc()
        parent.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """Runs a job's `Contest`. After a failure it has an `error`, and every result is None.

    Attributes:
        stage: The one that has begun and whose result has not been taken, if any.
    """

    def __init__(self, job: Job) -> None:
        # The workers are parallel already.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        # `stop` leaves a semaphore behind, which multiprocessing removes with a warning.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
        # A forked process shares the imports, but cannot use CUDA if one of them has touched it.
        context: Any = multiprocessing.get_context("spawn" if job.device == "cuda" else "forkserver")
        context.set_forkserver_preload(["benchmarks.model.contest", "benchmarks.model.hugging_face"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.job, self.stage = job, ""
        self.error: str | None = None

    def begin(self, stage: str) -> None:
        self.stage = stage
        with contextlib.suppress(ConnectionError):  # `result` then says how the process ended.
            self.pipe.send(stage)

    def result(self, deadline: float) -> Any:
        stage, self.stage = self.stage, ""
        if self.error:
            return None
        result, error = self._receive(deadline)
        if error:
            self.error = f"in {stage}: {error}"
            self.stop()
        return result

    def run(self, stage: str, timeout: float) -> Any:
        self.begin(stage)
        return self.result(time.monotonic() + timeout)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # `result` then says how the process ended.
            os.kill(self.process.pid, number)

    def stop(self) -> None:
        """The next job needs the memory, and an orderly exit takes seconds."""
        self.process.kill()
        self.process.join()

    def _receive(self, deadline: float) -> tuple[Any, str | None]:
        if not self.pipe.poll(max(0.0, deadline - time.monotonic())):
            return None, "out of time"
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return None, f"its process ended with status {self.process.exitcode}"


def await_rehearsals(workers: list[Worker], timeout: float, interrupt: IO[str] | None = None) -> None:
    """Returns when all have rehearsed or failed, or sooner if `interrupt` has something to read."""
    start = time.monotonic()
    while busy := {worker.pipe: worker for worker in workers if worker.stage}:
        sources: list[Any] = [*busy, interrupt] if interrupt else [*busy]
        ready = wait(sources, start + timeout - time.monotonic())
        for pipe, worker in busy.items():
            if pipe in ready or not ready:
                worker.result(start + timeout)
                state = "failed" if worker.error else "is ready"
                print(f"{worker.job.name} {state} after {time.monotonic() - start:.0f} s", flush=True)
        if interrupt in ready:
            return


def take_turns(workers: list[Worker], timeout: float) -> Iterator[Worker]:
    """Those still rehearsing would disturb the others' timings, so they are suspended and go last."""
    late = [worker for worker in workers if worker.stage]
    for worker in late:
        worker.send_signal(signal.SIGSTOP)
    try:
        yield from (worker for worker in workers if worker not in late)
    finally:
        for worker in late:
            worker.send_signal(signal.SIGCONT)
    await_rehearsals(late, timeout)
    yield from late
