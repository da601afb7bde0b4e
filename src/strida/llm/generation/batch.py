"""Decodes all of a model's replies together. They join and leave between steps.

There is no thread of its own: whichever thread waits for a reply takes the next step for all of them.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection

from strida.errors import Stopped
from strida.llm.generation.prefixes import PrefixCache
from strida.llm.generation.reply import Reply
from strida.llm.sequence import Decoder, Extension, Sequence
from strida.tuning import MOST_REQUESTS, PROMPT_PIECE_TOKENS, SHARED_PROMPT_PIECE

_POLL_SECONDS = 0.05  # between a waiting thread's looks at its stop event


class Batch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._waiting: deque[Reply] = deque()
        self._stepped = threading.Condition()
        self._stepper: object | None = None  # the call that is taking a step, which alone may touch what follows
        self._running: dict[Reply, Sequence] = {}
        self._prefixes = PrefixCache(decoder)

    def add(self, reply: Reply) -> None:
        self._waiting.append(reply)

    def step(self, needless: Callable[[], bool]) -> None:
        """Takes a step once no other thread is taking one, unless that is `needless` by then."""
        # Not a lock, which Ctrl-C could leave held, and which would keep a thread waiting whose token has come.
        this = object()
        try:
            with self._stepped:
                while self._stepper is not None and not needless():
                    self._stepped.wait(_POLL_SECONDS)
                if needless():
                    return
                self._stepper = this
            self._step()
        finally:
            if self._stepper is this:
                self._stepper = None
                with self._stepped:
                    self._stepped.notify_all()

    def _step(self) -> None:
        self._retire()
        if not (work := self._schedule()):
            return
        try:
            extensions = [Extension(self._running[reply], new, reply.draw) for reply, new in work.items()]
            predictions = self._decoder.extend(extensions, _AllEnded(work))
        except Exception as error:
            for reply in work:
                reply.error = error
        else:
            for reply, prediction in zip(work, predictions, strict=True):
                if len(self._running[reply]) == len(reply.ids) and not reply.ended:
                    try:
                        reply.advance(prediction)
                    except Exception as error:
                        reply.error = error
                    except BaseException:
                        reply.error = Stopped("the request was interrupted while its token was being chosen")
                        raise
        self._retire()

    def _retire(self) -> None:
        for reply in [reply for reply in self._running if reply.ended]:
            self._prefixes.keep(self._running.pop(reply))

    def _schedule(self) -> dict[Reply, list[int]]:
        """The last token of each reply that is under way, and pieces of the prompts, first come first served."""
        budget = SHARED_PROMPT_PIECE if any(reply.tokens for reply in self._running) else PROMPT_PIECE_TOKENS
        work, replies = {}, deque(self._running)
        while replies or budget:
            if (reply := replies.popleft() if replies else self._admit()) is None:
                break
            sequence = self._running[reply]
            if len(sequence) == len(reply.ids):  # an interrupted step lost its logits
                sequence.truncate(len(sequence) - 1)
            if reply.tokens:
                work[reply] = reply.ids[len(sequence) :]
            elif budget:
                work[reply] = reply.ids[len(sequence) : len(sequence) + budget]
                budget -= len(work[reply])
        return work

    def _admit(self) -> Reply | None:
        while self._waiting and (self._waiting[0].ended or self._waiting[0] in self._running):
            self._waiting.popleft()  # only now, so that an interruption cannot lose it
        if not self._waiting or len(self._running) >= MOST_REQUESTS:
            return None
        reply = self._waiting[0]
        try:
            sequence = self._prefixes.take(reply.ids[:-1], self._running.values())  # the last token gives the logits
        except Exception as error:
            reply.error = error
            return None
        reply.reused, self._running[reply] = len(sequence), sequence
        return reply


class _AllEnded:
    """An event that stops a step which nobody waits for any more."""

    def __init__(self, replies: Collection[Reply]) -> None:
        self._replies = replies

    def is_set(self) -> bool:
        return all(reply.ended for reply in self._replies)
