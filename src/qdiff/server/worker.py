"""The thread that runs the model, so that the event loop is always free to answer."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qdiff.backends.interface import pages_for
from qdiff.engine.model import Model
from qdiff.engine.session import Session
from qdiff.server.errors import Json, Refusal

# Tokens that come faster than this are written together, though never a first or a last one.
# Writing to a stream costs several times more than a token's event, and takes the GIL from a step.
ROUND_SECONDS = 0.015


@dataclass(frozen=True)
class Pass:
    """Work that needs every position's output, which the scheduler's jobs do not give."""

    tokens: int
    steps: Callable[[Session], Iterator[None]]  # It yields wherever others may run.


class Task(ABC):
    """What one request wants from the model. `start` and the passes run on the worker's thread."""

    streams = False
    size = 1  # The places that it takes in the queue.
    last_line = b""  # Of its stream.

    def __init__(self) -> None:
        self.news = asyncio.Event()
        self.passes: deque[Pass] = deque()
        self.cancelled = False
        self.error: Exception | None = None

    @abstractmethod
    def start(self, worker: "Worker") -> None:
        """Submit jobs, and add passes."""

    @abstractmethod
    def take(self) -> Iterable[Json]:
        """Read what the model has done since the last call. A stream gets events from that."""

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def whole(self) -> Json:
        """The response, if it is no stream."""

    @abstractmethod
    def counts(self) -> tuple[int, int, int]:
        """Tokens so far: of prompts, of those the cached ones, and generated."""

    def failure(self, refusal: Refusal, path: str) -> Json:
        """The event that ends a stream which has begun."""
        return refusal.as_json(path)

    def cancel(self) -> None:
        self.cancelled = True


class Worker:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.tasks: set[Task] = set()  # The event loop's own: all that are under way.
        self.interleaves = True  # Whether the scheduler may step beside the running pass.
        self._arrivals: deque[Task] = deque()
        self._passing: deque[Task] = deque()  # They take turns, a whole pass each.
        self._pass: Generator[None, None, None] | None = None
        self._news: set[Task] = set()
        self._urgent: set[Task] = set()
        self._next_round = 0.0
        self._woken, self._stopping = threading.Event(), False

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self.wake()
            thread.join()

    @contextmanager
    def doing(self, task: Task) -> Iterator[None]:
        """However the block ends, the task's pages are released."""
        self.tasks.add(task)
        self._arrivals.append(task)
        self.wake()
        try:
            yield
        finally:
            self.tasks.remove(task)
            task.cancel()
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    def announce(self, task: Task, is_urgent: bool = True) -> None:
        """On the worker's thread. The event loop is woken at most once for all that a step did."""
        (self._urgent if is_urgent else self._news).add(task)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping:
            self._woken.clear()
            try:
                while self._arrivals:
                    (task := self._arrivals.popleft()).start(self)
                    self._passing += [task] * bool(task.passes)
                is_busy = self._advance_pass()
                if self.interleaves:
                    is_busy |= self.model.scheduler.step()
            except Exception as error:  # Nothing should get here, but no client may hang.
                is_busy = False
                for task in list(self.tasks):
                    self._fail(task, error)
            if (now := time.monotonic()) >= self._next_round or not is_busy:
                self._urgent, self._news = self._urgent | self._news, set()
                self._next_round = now + ROUND_SECONDS
            if self._urgent:
                news, self._urgent = self._urgent, set()
                loop.call_soon_threadsafe(_tell, news)
            if not is_busy and not self._stopping:
                self._woken.wait()

    def _advance_pass(self) -> bool:
        if not self._passing:
            return False
        self._pass = self._pass or self._steps(self._passing[0])
        try:
            next(self._pass)
        except StopIteration:
            task, self._pass = self._passing.popleft(), None
            self._passing += [task] * bool(task.passes and not task.cancelled and not task.error)
        return True

    def _steps(self, task: Task) -> Generator[None, None, None]:
        work, limit = task.passes.popleft(), self.model.scheduler.cache.pages.limit
        # A session's pages cannot be preempted. So only one is open at a time, and where it could
        # leave a job without room, the jobs wait: load must never turn an answer into an error.
        self.interleaves = pages_for(work.tokens) + pages_for(self.model.context) <= limit
        session = self.model.session()
        try:
            for _ in () if task.cancelled else work.steps(session):
                yield
                if task.cancelled:
                    break
        except Exception as error:
            self._fail(task, error)
        finally:
            session.keep_prefix([])
            self.interleaves = True

    def _fail(self, task: Task, error: Exception) -> None:
        task.error = error
        self.announce(task)


def _tell(tasks: Iterable[Task]) -> None:
    for task in tasks:
        task.news.set()
