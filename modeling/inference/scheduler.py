"""Share one engine among concurrent callers: a thread runs the batch, and coroutines add to it and read from it."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from inkgpt.modeling.inference.engine import Engine
from inkgpt.modeling.inference.reply import Reply
from inkgpt.modeling.inference.settings import Settings

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_REPORTS = 0.08  # waking a reader for every token would take the cores from the model


class QueueFull(Exception):
    pass


class GenerationFailed(Exception):
    pass


class Job:
    """One caller's replies. Made and read in the event loop; only `report` runs in the engine's thread."""

    def __init__(self, replies: list[Reply], streamed: bool) -> None:
        self.replies, self.streamed = replies, streamed
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()
        self.ended = self.failed = self.has_reported = False

    async def progress(self) -> AsyncIterator[None]:
        """Yields when the replies have grown, if `streamed`, and last of all when they have ended."""
        ended = False
        while not ended:
            await self.changed.wait()
            self.changed.clear()
            ended = self.ended
            if self.failed:
                raise GenerationFailed("the model failed while it was answering; the log has the cause")
            yield

    def report(self, due: bool) -> None:
        self.ended = all(reply.done for reply in self.replies)
        has_begun = any(reply.tokens for reply in self.replies)
        if self.ended or (self.streamed and has_begun and (due or not self.has_reported)):
            self.has_reported = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.changed.set)

    def cancel(self) -> None:
        for reply in self.replies:
            reply.done = True


class Scheduler:
    """Runs an engine within `with`. `max_waiting` replies may wait beyond those in its batch.

    The engine is made in the thread that runs it. Each thread that computes gets a team of OpenMP workers, and with
    more workers than cores they sleep between operations, which slows every step.
    """

    engine: Engine

    def __init__(self, make_engine: Callable[[], Engine], max_waiting: int) -> None:
        self.make_engine, self.max_waiting = make_engine, max_waiting
        self.ready: Future[Engine] = Future()
        self.jobs: list[Job] = []
        self.arrived: list[Reply] = []
        self.lock, self.closed = threading.Condition(), False
        self.thread = threading.Thread(target=self.work, name="engine", daemon=True)

    def __enter__(self) -> "Scheduler":
        self.thread.start()
        self.engine = self.ready.result()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.closed = True
            self.fail(self.jobs)
            self.lock.notify()
        self.thread.join()

    @property
    def limit(self) -> int:
        return self.engine.batch_size + self.max_waiting

    @property
    def unfinished(self) -> int:
        return sum(not reply.done for job in self.jobs for reply in job.replies)

    @contextmanager
    def submit(self, replies: list[Reply], streamed: bool = False) -> Iterator[Job]:
        """Leaving the block, for whatever reason, cancels what is left of the job."""
        job = Job(replies, streamed)
        with self.lock:
            if self.unfinished + len(replies) > self.limit:
                raise QueueFull(f"the queue is full, at {self.limit} replies in progress or waiting; try again soon")
            self.jobs = [*self.jobs, job]  # a new list, because others read it without the lock
            self.arrived += replies
            self.lock.notify()
        try:
            yield job
        finally:
            job.cancel()

    def take_arrivals(self) -> list[Reply]:
        with self.lock:
            arrived, self.arrived = self.arrived, []
        return arrived

    def warm_engine(self) -> Engine:
        """It has taken a step, so that compiling, if any, is over before a caller waits."""
        engine = self.make_engine()
        for _ in engine.run(engine.start_replies([[0]], Settings(max_new_tokens=2)), arrivals=list):
            pass
        return engine

    def work(self) -> None:
        try:
            self.ready.set_result(self.warm_engine())
        except BaseException as error:
            self.ready.set_exception(error)
            return
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self.arrived or self.closed)
                if self.closed:
                    return
            try:
                self.run_batch()
            except Exception:
                logger.exception("generation failed")
                with self.lock:
                    self.fail([job for job in self.jobs if job.replies[0] not in self.arrived])

    def run_batch(self) -> None:
        """Returns when no reply is left, which frees the cache."""
        reported = time.monotonic()
        for _ in self.engine.run(self.take_arrivals(), self.take_arrivals):
            if due := time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
            self.report(due)
        self.report(True)

    def fail(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.failed = True
            job.cancel()
        self.report(True)

    def report(self, due: bool) -> None:
        with self.lock:
            for job in self.jobs:
                job.report(due)
            self.jobs = [job for job in self.jobs if not job.ended]
