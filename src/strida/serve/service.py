"""What all served models have in common: a name, a bounded queue, and threads that work for the event loop."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from strida.serve.limits import Limits, Refusal

_Work = TypeVar("_Work")


class Service(ABC):
    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.limits = name, limits
        self.queued = 0  # only the event loop changes it
        self.prompt_tokens = self.generated_tokens = 0

    @abstractmethod
    def prepare(self) -> None:
        """Compiles all that requests will need."""

    @contextmanager
    def admitted(self, count: int = 1) -> Iterator[None]:
        if self.queued + count > self.limits.queue:
            raise Refusal(503, f"{self.name} already holds {self.queued} requests; try again shortly", "overloaded")
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count


@dataclass(eq=False)
class Job(Generic[_Work]):
    work: _Work
    future: Future[Any] = field(default_factory=Future)  # it is cancelled once nobody waits for it


class Abandoned:
    """An event that stops a run once all its clients have gone."""

    def __init__(self, jobs: Sequence[Job[Any]]) -> None:
        self.jobs = jobs

    def is_set(self) -> bool:
        return all(job.future.cancelled() for job in self.jobs)


class Batcher(Generic[_Work]):
    """One run at a time, which has all the cores. What arrives meanwhile makes the next batch, so nothing idles.

    `choose` picks, from all that waits, what may run with the first. `run` gives a result for each.
    """

    def __init__(
        self,
        choose: Callable[[list[Job[_Work]]], list[Job[_Work]]],
        run: Callable[[list[_Work], Abandoned], Sequence[Any]],
    ) -> None:
        self.choose, self.run = choose, run
        self.waiting: list[Job[_Work]] = []
        self.lock, self.is_working = threading.Lock(), False

    async def results(self, works: Sequence[_Work]) -> list[Any]:
        jobs = [Job(work) for work in works]
        with self.lock:
            self.waiting += jobs
            if not self.is_working:
                threading.Thread(target=self._work, name="strida batches", daemon=True).start()
                self.is_working = True
        try:
            return [await asyncio.wrap_future(job.future) for job in jobs]
        finally:
            for job in jobs:
                job.future.cancel()

    def _work(self) -> None:
        while batch := self._next():
            self._attempt(batch)

    def _next(self) -> list[Job[_Work]]:
        with self.lock:
            self.waiting = [job for job in self.waiting if not job.future.cancelled()]
            batch = self.choose(self.waiting) if self.waiting else []
            taken, self.is_working = set(batch), bool(batch)
            self.waiting = [job for job in self.waiting if job not in taken]
            return batch

    def _attempt(self, batch: list[Job[_Work]]) -> None:
        """If a batch fails, each runs alone, so that one bad request does not fail the others."""
        try:
            results = self.run([job.work for job in batch], Abandoned(batch))
        except Exception as error:
            for job in (job for job in batch if not job.future.cancelled()):
                if len(batch) > 1:
                    self._attempt([job])
                else:
                    _settle(job.future.set_exception, error)
            return
        for job, result in zip(batch, results, strict=True):
            _settle(job.future.set_result, result)


def _settle(setter: Callable[[Any], None], value: Any) -> None:
    with suppress(InvalidStateError):  # its client has just gone
        setter(value)
