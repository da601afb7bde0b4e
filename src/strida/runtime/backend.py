"""Makes programs for one model's devices, from primitives or from the cache."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from strida.codegen.constants import digests_of, fold
from strida.codegen.cpu import jit
from strida.codegen.gpu.target import FEWEST_THREADS
from strida.codegen.kernel.llvm import Function
from strida.codegen.kernel.shader import Shader
from strida.devices.cpu import Cpu
from strida.devices.gpu import Binaries, Gpu, Loaded, TooManyThreads
from strida.devices.memory import Allocation
from strida.executable import codec
from strida.executable.format import Executable, Failure, Output, Port, SlotInfo
from strida.executable.steps import StepInfo
from strida.ir.dtypes import Array, named
from strida.ir.lowered import Conditions, Lowered
from strida.ir.sizes import expected
from strida.ir.tensor import Buffer
from strida.runtime.packing import Packer
from strida.runtime.program import NativeProgram, Program
from strida.runtime.run import Run
from strida.runtime.workspace import Workspaces

if TYPE_CHECKING:
    from strida.codegen.driver import Listener, Pipeline

_HALVES = {"fp16": "float16", "bf16": "bfloat16"}
_FEW_WEIGHTS = 1 << 14  # elements
_LARGE_WEIGHTS = 1 << 20  # bytes


class LowerAgain(Exception):
    """The back end has learnt something that calls for other kernels, and its passes have used up the primitives."""


class Backend(Protocol):
    is_cautious: bool  # it cannot check during a run what a plan expects of a measured size

    def compile(self, lowered: Lowered, run: Run, pins: Mapping[str, str]) -> Program:
        """`pins` gives a device for some nodes, by their labels."""


class Stored(NamedTuple):
    """A block of bytes for the cache. A GPU's are fetched only when they are written."""

    size: int
    content: Callable[[], Array]


class NativeBackend:
    """It holds the model's packed weights and working memory."""

    is_cautious = False
    listener: Listener | None = None  # hears of every stage of compiling

    def __init__(self, cpu: Cpu, gpus: Mapping[Gpu, Binaries | None], home: str, precision: str) -> None:
        self.cpu, self.binaries, self.precision = cpu, gpus, precision
        self.devices: list[Cpu | Gpu] = [cpu, *gpus]
        self.gpus, self.names = dict(enumerate(gpus, 1)), [device.name for device in self.devices]
        self.targets = {number: gpu.target for number, gpu in self.gpus.items()}
        self.home = self.names.index(home)
        self.workspaces = Workspaces(self.devices)
        self.weights: weakref.WeakValueDictionary[tuple[int, str], Allocation] = weakref.WeakValueDictionary()

    @property
    def identity(self) -> object:
        """All that its programs depend on, besides the model and Strida's own code."""
        return [device.identity for device in self.devices], self.home, self.precision if self.gpus else None

    def pipelines(self) -> list[Pipeline]:
        from strida.codegen.cpu.pipeline import CpuPipeline

        if not self.gpus:
            return [CpuPipeline(self.cpu.target)]
        from strida.codegen.gpu.pipeline import GpuPipeline

        half = named(_HALVES[self.precision]) if self.precision in _HALVES else None
        return [CpuPipeline(self.cpu.target), *(GpuPipeline(target, half) for target in self.targets.values())]

    def compile(self, lowered: Lowered, run: Run, pins: Mapping[str, str]) -> NativeProgram:
        from strida.codegen.driver import generate  # a start from the cache never needs the compiler
        from strida.executable.assembler import assemble
        from strida.executable.dataflow import describe

        for gpu in self.gpus.values():
            gpu.check_process()
        with jit.Loader(self.cpu.target) as loader:

            def generated(source: object) -> None:
                run.poll()
                if isinstance(source, Function):
                    loader.add(source)

            numbers = {label: self.names.index(name) for label, name in pins.items()}
            code = generate(lowered, self.pipelines(), self.home, numbers, self.listener, run.poll, generated)
            loader.flush()
            sources = {(group.device, call.source.name): call.source for group, call in code.calls.items()}
            kernels = self._loaded({key: x for key, x in sources.items() if isinstance(x, Shader)}, run)
            wanted = [code.constants(device) for device in range(len(self.devices))]
            digests = digests_of(buffer for buffers in wanted for buffer in buffers)
            constants = dict(
                pair for n, buffers in enumerate(wanted) for pair in self._folded(n, buffers, digests, run)
            )
            pauses = [0, *(target.work_between_polls for target in self.targets.values())]
            executable, steps = assemble(lowered, code, digests.__getitem__, pauses), describe(code.calls, self.names)
            kernels |= {(0, name): library for name, library in loader.libraries(run.poll).items()}
        run.kernels_compiled += len(loader.new)
        return NativeProgram(executable, lowered.conditions, self.workspaces, kernels, constants, lambda: steps)

    def _loaded(
        self, shaders: Mapping[tuple[int, str], Shader], run: Run
    ) -> dict[tuple[int, str], jit.Library | Loaded]:
        """A driver says only after compiling how many threads a kernel gets. Fewer call for other tiles."""
        kernels: dict[tuple[int, str], jit.Library | Loaded] = {}
        for number, gpu in self.gpus.items():
            own = [shader for (device, _), shader in shaders.items() if device == number]
            try:
                loaded, new = gpu.load(own, self.binaries[gpu], run.poll)
            except TooManyThreads as error:
                if (threads := self.targets[number].threads) <= FEWEST_THREADS:
                    raise
                self.targets[number] = replace(gpu.target, threads=threads // 2)
                raise LowerAgain from error
            run.kernels_compiled += new
            kernels |= {(number, name): kernel for name, kernel in loaded.items()}
        return kernels

    def _folded(
        self, device: int, buffers: Sequence[Buffer], digests: Mapping[Buffer, str], run: Run
    ) -> Iterator[tuple[tuple[int, str], Allocation]]:
        """For a GPU, large ones one at a time, so that the host never holds a second copy of all the weights."""
        held = {key: block for x in buffers if (block := self.weights.get(key := (device, digests[x])))}
        yield from held.items()
        missing = {digests[x]: x for x in buffers if (device, digests[x]) not in held}.values()
        together = dict.fromkeys(x for x in missing if not device or expected(x.size) <= _FEW_WEIGHTS)
        on_cpu = NativeBackend(self.cpu, {}, self.cpu.name, self.precision)  # whose working memory ends with it
        packer = Packer(missing, lambda plan: on_cpu.compile(plan, run, {}))
        for batch in (together, *([x] for x in missing if x not in together)):
            for buffer, content in fold(batch, run.poll, run.reserve, packer).items():
                yield (device, digests[buffer]), self._placed(device, digests[buffer], content)

    def _placed(self, device: int, digest: str, content: Array) -> Allocation:
        if block := self.weights.get((device, digest)):
            return block
        if gpu := self.gpus.get(device):
            block = Allocation((memory := gpu.take(content.size)).handle, content.size, memory)
            gpu.upload(block.handle, content)
            if content.size >= _LARGE_WEIGHTS:
                gpu.download([])  # until then, wgpu keeps a copy
        else:
            block = Allocation(content.ctypes.data, content.size, content)
        self.weights[device, digest] = block
        return block

    def store(self, program: NativeProgram) -> dict[str, Stored]:
        """Blocks with the same name have the same content, so that plans can share them."""
        blocks = {
            digest: Stored(block.size, functools.partial(self._content, device, block))
            for (device, digest), block in program.constants.items()
        }

        def add(kind: str, content: bytes) -> str:
            name = f"{kind}.{hashlib.sha256(content).hexdigest()[:32]}"
            blocks[name] = Stored(len(content), functools.partial(np.frombuffer, content, np.uint8))
            return name

        libraries = [*program.native.libraries, *(library for gpu in self.gpus.values() for library in gpu.natives())]
        libraries += [kernel for kernel in program.kernels.values() if isinstance(kernel, jit.Library)]
        code = [([add("code", each) for each in x.objects], x.names) for x in dict.fromkeys(libraries)]
        shaders = {key: kernel.shader for key, kernel in program.kernels.items() if isinstance(kernel, Loaded)}
        sources = {step.kernel: step.source for step in program.steps}
        steps = add("steps", codec.encode(([step._replace(source="") for step in program.steps], sources)))
        add("program", codec.encode((program.executable, code, shaders, steps)))
        return blocks

    def _content(self, device: int, block: Allocation) -> Any:
        if not device:
            return block.owner
        self.gpus[device].download([(block.handle, content := np.empty(block.size, np.uint8))])
        return content

    def restore(self, blocks: Mapping[str, Array], conditions: Conditions, run: Run) -> NativeProgram:
        (head,) = (block for name, block in blocks.items() if name.startswith("program."))
        types = Executable, Failure, Output, Port, SlotInfo, Shader
        executable, code, shaders, steps = codec.decode(head.tobytes(), types)
        libraries: dict[str, jit.Library] = {}
        for objects, names in code:
            libraries |= jit.load_objects([blocks[each].tobytes() for each in objects], names, self.cpu.target)
        for gpu in self.gpus.values():
            gpu.natives()  # takes hold of the launcher's code, which came with the rest
        kernels = self._loaded(shaders, run) | {key: libraries[key[1]] for key in executable.kernels if not key[0]}
        constants = {
            (device, digest): self._placed(device, digest, blocks[digest]) for device, digest in executable.constants
        }
        describe = functools.partial(_steps, blocks[steps])
        return NativeProgram(executable, conditions, self.workspaces, kernels, constants, describe)


def _steps(block: Array) -> list[StepInfo]:
    steps, sources = codec.decode(block.tobytes(), [StepInfo])
    return [step._replace(source=sources[step.kernel]) for step in steps]
