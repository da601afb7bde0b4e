"""One model's entry in the cache: its interface, its plans, and their machine code and packed weights."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strida import system
from strida.errors import ModelError
from strida.executable import codec
from strida.formats.files import ModelFile, digest_of
from strida.ir.dtypes import ALIGNMENT, Array
from strida.ir.graph import TensorInfo
from strida.ir.guards import Guard
from strida.ir.lowered import Conditions, Pattern
from strida.runtime import cache
from strida.runtime.backend import NativeBackend
from strida.runtime.locks import Lock
from strida.runtime.plan import Plan
from strida.runtime.program import NativeProgram
from strida.runtime.run import Run

_MOST_PLANS = 64  # for one starting point
_WORD_WEIGHTS = np.arange(1, 1024, 2, dtype=np.uint64) ** 3  # odd, so that no bit of a word is lost


class Interface(NamedTuple):
    """What a model needs to know of itself before its graph is read."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[TensorInfo, ...]
    metadata: dict[str, str]
    signatures: tuple[str, ...]

    @property
    def has_first_values(self) -> bool:
        """Of its state. One that starts empty, as a cache does, has none."""
        return any(0 not in (info.shape or ()) for info in self.state)


class Extent(NamedTuple):
    """Where a block of bytes lies."""

    file: str
    start: int
    size: int
    checksum: str


_TYPES = Interface, TensorInfo, Extent, Plan, Pattern, Guard, Conditions


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()[:32]


@functools.cache
def _own_code() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(block: Array) -> str:
    """Meant for accidents, and as fast as memory: hashing all of it would take longer than the rest of a warm start.

    Within a page each word counts by its place, and the pages' sums are hashed in order.
    """
    whole = block.size - block.size % _WORD_WEIGHTS.nbytes
    sums = block[:whole].view(np.uint64).reshape(-1, _WORD_WEIGHTS.size) @ _WORD_WEIGHTS
    return hashlib.sha256(sums.tobytes() + block[whole:].tobytes()).hexdigest()[:16]


class Store:
    def __init__(self, file: ModelFile, backend: NativeBackend, options: object) -> None:
        self.file, self.backend, self.content = file, backend, digest_of(file.data)
        self.path = cache.entry_path(_digest(self.content, options, backend.identity, _own_code()))
        self.neighbours: dict[str, str] = {}  # the digest of each file that holds weights
        self.places: dict[str, Extent] = {}
        self.maps: dict[str, Array] = {}
        self.lock = Lock()

    def interface(self) -> Interface | None:
        if (record := cache.read_record(self.path / "interface")) is None:
            return None
        interface, neighbours = codec.decode(record, _TYPES)
        self.neighbours = {name: digest_of(self.file.neighbour(name)) for name in neighbours}
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return interface if self.neighbours == neighbours else None

    def add_interface(self, interface: Interface) -> None:
        self.neighbours = {name: digest_of(data) for name, data in self.file.neighbours.items()}
        self.check_unchanged()
        cache.write_record(self.path / "interface", codec.encode((interface, self.neighbours)))

    def check_unchanged(self) -> None:
        """Whatever is made from a mapped file may be kept under its digest only if it still has that content."""
        if self.file.may_have_changed():
            now = [digest_of(data) for data in (self.file.data, *map(self.file.neighbour, self.neighbours))]
            if now != [self.content, *self.neighbours.values()]:
                raise ModelError(f"{self.file.name} has been overwritten since it was loaded; load it again")

    @contextlib.contextmanager
    def compiling_alone(self, run: Run) -> Iterator[None]:
        """Waits while another process compiles this model, as it is likely to be making the same plan."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # not every folder can be written or locked
                file = stack.enter_context((self.path / "lock").open("ab"))
                while not system.try_to_lock(file):
                    run.poll()
                    time.sleep(0.02)
                stack.callback(system.unlock, file)
            yield

    def _plan_files(self, start: object) -> tuple[str, list[Path]]:
        stem = _digest(start, self.neighbours)
        return stem, sorted(self.path.glob(f"{stem}.*.plan"))

    def find(self, start: object, values: Mapping[str, Any], run: Run) -> Plan | None:
        """A stored plan that begins at `start` and fits the call."""
        with self.lock:
            for path in self._plan_files(start)[1]:
                if (record := cache.read_record(path)) is None:
                    continue
                plan, places = codec.decode(record, _TYPES)
                self.places |= places
                if plan.conditions.match(values) is None:
                    continue
                blocks = {name: block for name, place in places.items() if (block := self._block(place)) is not None}
                if len(blocks) == len(places):
                    program = self.backend.restore(blocks, plan.conditions, run) if blocks else None
                    restored: Plan = replace(plan, program=program)
                    return restored
                with contextlib.suppress(OSError):
                    path.unlink()
        return None

    def _block(self, place: Extent) -> Array | None:
        with contextlib.suppress(OSError, ValueError):
            if place.file not in self.maps:
                with system.open_to_map(self.path / place.file) as file:
                    self.maps[place.file] = _mapped(file.fileno())
            block = self.maps[place.file][place.start : place.start + place.size]
            if block.size == place.size and _checksum(block) == place.checksum:
                return block
        self.maps.pop(place.file, None)
        self.places = {name: other for name, other in self.places.items() if other.file != place.file}
        return None

    def add(self, start: object, plan: Plan) -> None:
        self.check_unchanged()
        with self.lock:
            stem, others = self._plan_files(start)
            blocks = self.backend.store(plan.program) if isinstance(plan.program, NativeProgram) else {}
            if len(others) >= _MOST_PLANS or sum(block.size for block in blocks.values()) > cache.limit():
                return
            whole = {file for file in {place.file for place in self.places.values()} if (self.path / file).exists()}
            new = {
                name: x for name, x in blocks.items() if name not in self.places or self.places[name].file not in whole
            }
            file, places = f"{_digest(*new, self.neighbours)}.blocks", dict[str, Extent]()

            def pieces() -> Iterator[Any]:
                size = 0
                for name, stored in new.items():
                    block, padding = stored.content(), bytes(-stored.size % ALIGNMENT)
                    places[name] = Extent(file, size, block.size, _checksum(block))
                    size += block.size + len(padding)
                    yield from (block, padding)

            if not new or cache.write(self.path / file, pieces()):
                self.places |= places
                record = codec.encode((replace(plan, program=None), {name: self.places[name] for name in blocks}))
                cache.write_record(self.path / f"{stem}.{_digest(record)}.plan", record)


def _mapped(descriptor: int) -> Array:
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    system.prefer_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)
