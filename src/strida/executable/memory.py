"""Writes the instructions that say where each buffer lies."""

from __future__ import annotations

from collections.abc import Callable

from strida.codegen.driver import Code
from strida.executable.format import FIRST_ARRAY, Op, Output, Port, Register, SlotInfo
from strida.executable.writer import Writer
from strida.ir.dtypes import ALIGNMENT
from strida.ir.intervals import interval
from strida.ir.lowered import Lowered
from strida.ir.primitives import Input, Loop
from strida.ir.sizes import Size, maximum, round_up, running_totals, varies_in_run
from strida.ir.tensor import Buffer, Tensor
from strida.passes.memory import Slot
from strida.passes.schedule import Control, storage_of, walk

_CPU = 0


class Memory:
    """On the CPU, the slots of fixed size and the threads' scratch memory lie end to end in one arena.

    On a GPU each slot is an allocation of its own, as WGSL cannot both read and write one in a kernel.
    """

    def __init__(
        self,
        w: Writer,
        lowered: Lowered,
        code: Code,
        digest_of: Callable[[Buffer], str],
        devices: int,
        capacity: int | None,
    ) -> None:
        self.w, self.lowered, self.code, self.digest_of = w, lowered, code, digest_of
        self.devices, self.capacity = devices, capacity
        self.inputs = {buffer: number for number, buffer in enumerate(lowered.inputs)}
        self.bases: dict[tuple[Buffer, int], int] = {}
        self.slot_numbers: dict[Buffer, int] = {}  # of the buffers in dynamic slots; a register each
        self.moving: set[Buffer] = set()  # those whose memory changes during a run
        self.known: dict[object, int] = {}
        self.counts = [0] * devices  # of slots
        w.move(w.prologue, Register.MEMORY, w.size(0))
        self.place_slots()
        self.place_outputs()
        if capacity is not None:
            w.executable.input_sizes = [w.size(x.size * x.dtype.itemsize) for x in lowered.inputs]

    def new_slot(self, device: int, size: int, is_dynamic: bool) -> int:
        """Gives its number. `size` is a register."""
        number = self.counts[device] * self.devices + device
        self.counts[device] += 1
        self.w.executable.slots.append(SlotInfo(number, size, is_dynamic))
        if not is_dynamic or self.capacity is not None:
            self.count(size)
        return number

    def count(self, size: int) -> None:
        self.w.prologue += [Op.MULTIPLY_ADD, Register.MEMORY, size, self.w.size(1), Register.MEMORY]

    def fixed_slot(self, device: int, size: int) -> int:
        """Gives the register of its memory."""
        w = self.w
        return w.compute(w.setup, Op.RESERVE, w.size(self.new_slot(device, size, False)), size, w.size(0))

    def bound(self, *sizes: Size) -> int:
        """A register with the most that these can be, if the host asked for that."""
        if self.capacity is None:
            return self.w.size(0)
        return self.w.size(maximum([0, *(interval(size, self.capacity).high for size in sizes)]))

    def place_slots(self) -> None:
        w, slot_of = self.w, self.code.slots
        slots = list(dict.fromkeys(slot_of.values()))
        bases = self.place_arena([slot for slot in slots if slot.device == _CPU and not slot.is_dynamic])
        # The largest come first, so that different plans ask the same slots for similar sizes.
        for slot in sorted(slots, key=lambda slot: -slot.room):
            if slot.device != _CPU and not slot.is_dynamic:
                bases[slot] = self.fixed_slot(slot.device, w.size(maximum(slot.sizes)))
        loops = [step.primitive for step in walk(self.code.steps) if isinstance(step, Control)]
        swaps = [pair for loop in loops if isinstance(loop, Loop) for pair in loop.swaps]
        for old, new in [pair for pair in swaps if slot_of[pair[0]].is_dynamic] * 2:
            slot_of[old].sizes = slot_of[new].sizes = slot_of[old].sizes | slot_of[new].sizes
        numbers = {slot: self.new_slot(slot.device, self.bound(*slot.sizes), True) for slot in slots if slot.is_dynamic}
        self.moving = {*(x for pair in swaps for x in pair), *(x for x, slot in slot_of.items() if slot.is_dynamic)}
        for buffer, slot in slot_of.items():
            base = w.size(0) if slot.is_dynamic else bases[slot]
            self.bases[buffer, slot.device] = self.copy_of(base) if buffer in self.moving else base
            if slot.is_dynamic:
                self.slot_numbers[buffer] = self.copy_of(w.size(numbers[slot]))

    def copy_of(self, register: int) -> int:
        self.w.move(self.w.setup, copy := self.w.register(), register)
        return copy

    def place_arena(self, slots: list[Slot]) -> dict[Slot, int]:
        w, scratches = self.w, [call.scratch for call in self.code.calls.values()]
        *starts, end = running_totals([round_up(maximum(slot.sizes), ALIGNMENT) for slot in slots])
        self.scratch_stride = w.size(maximum([0, *(size for size in scratches if not varies_in_run(size))]))
        size = w.compute(w.prologue, Op.MULTIPLY_ADD, self.scratch_stride, Register.THREADS, w.size(end))
        arena = self.fixed_slot(_CPU, size)
        *bases, self.scratch_base = (
            w.compute(w.setup, Op.MULTIPLY_ADD, w.size(start), w.size(1), arena) for start in (*starts, end)
        )
        if varying := [size for size in scratches if varies_in_run(size)]:
            size = w.compute(w.prologue, Op.MULTIPLY_ADD, self.bound(*varying), Register.THREADS, w.size(0))
            self.scratch_slot = self.new_slot(_CPU, size, True)
        return dict(zip(slots, bases, strict=True))

    def place_outputs(self) -> None:
        for register, (buffer, device) in enumerate(self.code.results, FIRST_ARRAY + len(self.inputs)):
            if not isinstance(buffer, Input) and buffer not in self.slot_numbers:
                self.bases[buffer, device] = self.data_of(register, device)
                self.count(self.w.size(buffer.size * buffer.dtype.itemsize))

    def data_of(self, register: int, device: int) -> int:
        return self.w.compute(self.w.setup, Op.FETCH, register, Register.DATA_OFFSET) if device == _CPU else register

    def outputs(self) -> list[Output]:
        """Call it at the end of the body, which then says where the measured ones are."""
        w, described = self.w, []
        pairs = zip(self.lowered.outputs, self.code.results, strict=True)
        for register, ((name, x), (buffer, device)) in enumerate(pairs, FIRST_ARRAY + len(self.inputs)):
            sizes = [*x.shape, x.size * x.dtype.itemsize]
            if in_slot := buffer in self.slot_numbers:
                registers = [w.register() for _ in sizes]
                for target, size in zip(registers, sizes, strict=True):
                    w.move(w.prologue, target, self.bound(size))
                    w.move(w.body, target, w.size(size))
                w.move(w.body, register := w.register(), self.slot_numbers[buffer])
            else:
                registers = list(map(w.size, sizes))
            replaced = self.inputs[buffer] if isinstance(buffer, Input) else None
            described.append(Output(name, x.dtype, registers[:-1], registers[-1], device, register, in_slot, replaced))
        return described

    def base(self, buffer: Buffer, device: int) -> int:
        w = self.w
        if buffer.constant:
            return w.named(w.executable.constants, (device, self.digest_of(buffer)))
        if (buffer, device) not in self.bases:
            assert isinstance(buffer, Input)
            register = FIRST_ARRAY + self.inputs[buffer] if device == _CPU else w.register()
            w.executable.ports.append(Port(self.inputs[buffer], device, register))
            self.bases[buffer, device] = self.data_of(register, device)
        return self.bases[buffer, device]

    def address(self, x: Tensor, device: int) -> int:
        w, buffer, offset = self.w, storage_of(x.buffer), x.region.offset
        base = self.base(buffer, device)
        if offset == 0:
            return base
        assert device == _CPU, "a GPU's kernels add their offsets themselves"
        operands = w.size(offset), w.size(x.dtype.itemsize), base
        if buffer in self.moving or varies_in_run(offset):
            return w.compute(w.body, Op.MULTIPLY_ADD, *operands)
        return self.once(*operands)

    def of_register(self, register: int) -> int:
        """The address of a register."""
        return self.once(self.w.size(int(register)), self.w.size(8), Register.ADDRESS)

    def once(self, *operands: int) -> int:
        if operands not in self.known:
            self.known[operands] = self.w.compute(self.w.setup, Op.MULTIPLY_ADD, *operands)
        return self.known[operands]

    def reserve(self, buffer: Buffer, count: Size, kept: Size = 0) -> None:
        """Makes room for so many elements, if the buffer's size is measured."""
        if buffer in self.slot_numbers:
            w, base = self.w, self.bases[buffer, self.code.slots[buffer].device]
            sizes = [w.size(each * buffer.dtype.itemsize) for each in (count, kept)]
            w.body += [Op.RESERVE, base, self.slot_numbers[buffer], *sizes]

    def scratch(self, size: Size) -> tuple[int, int]:
        """The registers of its address, and of each thread's share."""
        w = self.w
        if not varies_in_run(size):
            return self.scratch_base, self.scratch_stride
        in_all = w.compute(w.body, Op.MULTIPLY_ADD, stride := w.size(size), Register.THREADS, w.size(0))
        return w.compute(w.body, Op.RESERVE, w.size(self.scratch_slot), in_all, w.size(0)), stride

    def swap(self, old: Buffer, new: Buffer) -> None:
        device = self.code.slots[old].device
        self.w.body += [Op.SWAP, self.bases[old, device], self.bases[new, device], 0, 0]
        if old in self.slot_numbers:
            self.w.body += [Op.SWAP, self.slot_numbers[old], self.slot_numbers[new], 0, 0]
