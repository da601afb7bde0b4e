"""Turns a plan's steps into the runner's instructions, size arithmetic and arena offsets included."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strida.codegen.cpu.kernel import Argument, Call, Failure, FailureFlag
from strida.errors import LimitError
from strida.executable.format import FAILURE_ADDRESS, FIRST_ARRAY, Assembly
from strida.executable.interpreter import INSTRUCTION, MAX_ARGUMENTS, Op, Register
from strida.ir.primitives import Loop
from strida.ir.sizes import Atom, Size, maximum, total, varies_in_run
from strida.ir.tensor import Buffer, Tensor
from strida.passes.memory import Arena
from strida.passes.schedule import Control, Group, Step, storage_of

_PER_ELEMENT = 4  # the work of loading or storing one, in the runner's units


def assemble(
    steps: Sequence[Step],
    calls: dict[Group, Call],
    arrays: Sequence[Buffer],
    arena: Arena,
    digest_of: Callable[[Buffer], str],
) -> Assembly:
    return _Assembler(calls, arrays, arena, digest_of).assemble(steps)


def work_of(group: Group) -> Size:
    """A rough cost, which decides whether threads share a kernel and how often the runner looks at the clock."""
    terms = len(group.formula.terms)
    moved = total(x.buffer.size for x in group.anchor.operands) if group.anchor else 0
    return group.flops + _PER_ELEMENT * (group.write.size * terms + moved)


class _Assembler:
    def __init__(
        self, calls: dict[Group, Call], arrays: Sequence[Buffer], arena: Arena, digest_of: Callable[[Buffer], str]
    ) -> None:
        self.calls, self.arrays, self.arena, self.digest_of = calls, arrays, arena, digest_of
        self.numbers = {group: number for number, group in enumerate(calls)}
        self.result = Assembly(len(arrays), registers=[0] * (FIRST_ARRAY + len(arrays)))
        self.setup: list[int] = []  # what holds for the whole run
        self.body: list[int] = []
        self.targets: list[int] = []  # where in the body there are positions, which move once the setup is known
        self.known: dict[object, int] = {}
        self.counters: dict[str, int] = {}
        self.bases: dict[Buffer, int] = {}
        self.swapped: set[Buffer] = set()

    def assemble(self, steps: Sequence[Step]) -> Assembly:
        result = self.result
        for number, buffer in enumerate(self.arrays, FIRST_ARRAY):
            self.bases[buffer] = self.compute(self.setup, Op.FETCH, number, Register.DATA_OFFSET)
        shelves = [int(Register.ARENA)]
        for size in self.arena.shelves:
            shelves.append(self.compute(self.setup, Op.MULTIPLY_ADD, self.size(size), self.size(1), shelves[-1]))
        self.bases |= {buffer: shelves[shelf] for buffer, shelf in self.arena.shelf_of.items()}
        self.find_swaps(steps)
        self.block(steps)
        self.body += [Op.END, 0, 0, 0, 0]
        for place in self.targets:
            self.body[place] += len(self.setup)
        result.code = [*map(int, self.setup + self.body)]
        result.launches = {position + len(self.setup): group for position, group in result.launches.items()}
        result.arena = total(self.arena.shelves)
        result.scratch = maximum([0, *(call.scratch for call in self.calls.values())])
        result.largest_work = maximum([0, *map(work_of, self.calls)])
        return result

    def find_swaps(self, steps: Sequence[Step]) -> None:
        """A loop-carried value changes its address, so it needs a register of its own."""
        for step in steps:
            if isinstance(step, Control):
                for slot in (
                    [s for pair in step.primitive.swaps for s in pair] if isinstance(step.primitive, Loop) else []
                ):
                    self.swapped.add(slot)
                    self.bases[slot] = self.compute(
                        self.setup, Op.MULTIPLY_ADD, self.bases[slot], self.size(1), self.size(0)
                    )
                for block in step.blocks:
                    self.find_swaps(block)

    def register(self, value: int = 0) -> int:
        self.result.registers.append(value)
        return len(self.result.registers) - 1

    def named(self, table: dict[str, int], name: str) -> int:
        if name not in table:
            table[name] = self.register()
        return table[name]

    def compute(self, code: list[int], op: Op, b: int, c: int, d: int = 0) -> int:
        code += [op, self.register(), b, c, d]
        return code[-4]

    def size(self, size: Size) -> int:
        if size in self.known:
            return self.known[size]
        if isinstance(size, int):
            if not -(2**63) <= size < 2**63:
                raise LimitError("a tensor has more elements than 64 bits can count")
            return self.known.setdefault(size, self.register(size))
        varies = varies_in_run(size)
        code, result = self.body if varies else self.setup, self.size(0)
        for atoms, factor in size.terms.items():
            term, *others = [self.size(factor), *(self.atom(atom, code) for atom in atoms)]
            for other in others[:-1]:
                term = self.compute(code, Op.MULTIPLY_ADD, term, other, self.size(0))
            result = self.compute(code, Op.MULTIPLY_ADD, term, others[-1] if others else self.size(1), result)
        return result if varies else self.known.setdefault(size, result)

    def atom(self, atom: Atom, code: list[int]) -> int:
        if not atom.args:
            return self.named(self.counters if atom.kind == "counter" else self.result.symbols, atom.text)
        if atom in self.known:
            return self.known[atom]
        varies = any(map(varies_in_run, atom.args))
        result, *others = map(self.size, atom.args)
        for other in others:
            op = Op.FLOOR if atom.kind == "floor" else Op.MAXIMUM
            result = self.compute(code if varies else self.setup, op, result, other)
        return result if varies else self.known.setdefault(atom, result)

    def address(self, x: Tensor) -> int:
        buffer, offset = storage_of(x.buffer), x.region.offset
        base = self.named(self.result.constants, self.digest_of(buffer)) if buffer.constant else self.bases[buffer]
        if offset == 0:
            return base
        operands = self.size(offset), self.size(x.dtype.itemsize), base
        if buffer in self.swapped or varies_in_run(offset):
            return self.compute(self.body, Op.MULTIPLY_ADD, *operands)
        if operands not in self.known:
            self.known[operands] = self.compute(self.setup, Op.MULTIPLY_ADD, *operands)
        return self.known[operands]

    def argument(self, argument: Argument) -> int:
        if isinstance(argument, Failure):
            self.result.failures.append(argument.origin)
            return self.size(len(self.result.failures))
        if isinstance(argument, FailureFlag):
            return FAILURE_ADDRESS
        return self.address(argument) if isinstance(argument, Tensor) else self.size(argument)

    def jump(self, op: Op, a: int, b: int = 0, target: int = 0) -> int:
        """Returns the place of the target, to be filled in by `land` for a jump forwards."""
        self.body += [op, a, b, target, 0]
        self.targets.append(len(self.body) - INSTRUCTION + 3)
        return self.targets[-1]

    def go(self, target: int = 0) -> int:
        return self.jump(Op.UNLESS_LESS, self.size(0), self.size(0), target)

    def land(self, *jumps: int) -> None:
        for place in jumps:
            self.body[place] = len(self.body)

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Group):
                self.launch(step)
            elif isinstance(step.primitive, Loop):
                self.loop(step.primitive, step.blocks[0])
            else:
                to_else = self.jump(Op.UNLESS_TRUE, self.address(step.primitive.operands[0]))
                self.block(step.blocks[0])
                to_end = self.go()
                self.land(to_else)
                self.block(step.blocks[1])
                self.land(to_end)

    def launch(self, group: Group) -> None:
        call = self.calls[group]
        assert len(call.arguments) <= MAX_ARGUMENTS, "fusion bounds the size of a kernel"
        arguments = [self.argument(argument) for argument in call.arguments]
        sizes = [
            self.size(size) for size in (call.tasks, work_of(group) + call.extra_work, group.flops, call.most_parts)
        ]
        self.result.launches[len(self.body)] = self.numbers[group]
        self.body += [
            Op.LAUNCH,
            self.named(self.result.kernels, call.function.name),
            *sizes,
            len(arguments),
            *arguments,
        ]

    def loop(self, loop: Loop, body: Sequence[Step]) -> None:
        counter, zero, one = self.named(self.counters, str(loop.counter)), self.size(0), self.size(1)
        self.body += [Op.MULTIPLY_ADD, counter, zero, zero, zero]
        top = len(self.body)
        exits = [] if loop.trips is None else [self.jump(Op.UNLESS_LESS, counter, self.size(loop.trips))]
        exits += [self.jump(Op.UNLESS_TRUE, self.address(loop.going.tensor))] if loop.going else []
        self.block(body)
        for old, new in loop.swaps:
            self.body += [Op.SWAP, self.bases[old], self.bases[new], 0, 0]
        self.body += [Op.MULTIPLY_ADD, counter, counter, one, one]
        self.go(top)
        self.land(*exits)
