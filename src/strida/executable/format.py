"""An executable: instructions over a file of 64-bit registers. It holds no address, so it can be stored or exported.

Its code has four parts, one after another:

    prologue    checks the parameters against the guards, works out the sizes, and stops with Status.BOUND
    set-up      works out the addresses
    body        launches the kernels, and stops with Status.DONE
    rollback    undoes what the body has done to the state
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from strida.ir.dtypes import DType


class Op(enum.IntEnum):
    """The operands a, b, c and d are register numbers, except for a target, a failure or a status."""

    MULTIPLY_ADD = 0  # a = b * c + d; a result beyond 64 bits is a misfit
    FLOOR = enum.auto()  # a = b // c, or 0 if c is 0
    MAXIMUM = enum.auto()  # a = max(b, c)
    MINIMUM = enum.auto()
    FETCH = enum.auto()  # a = the word at the address b + c
    FETCH_BYTE = enum.auto()
    SWAP = enum.auto()  # a, b = b, a
    UNLESS_LESS = enum.auto()  # go to the target c unless a < b
    REQUIRE = enum.auto()  # unless a <= b, end with the failure c
    RESERVE = enum.auto()  # a = the memory of slot b, which needs c bytes; if it must grow, it keeps the first d
    # The kernel at a, with b tasks, c work and d flops. Further registers follow, then a count and the arguments.
    LAUNCH = enum.auto()  # on the CPU; they are its most parts, the scratch memory and each thread's share of that
    ENQUEUE = enum.auto()  # for a GPU; the only one is the work after which to pause
    STOP = enum.auto()  # with the status a


INSTRUCTION = 5  # words
EXTRA_OPERANDS = {Op.LAUNCH: 3, Op.ENQUEUE: 1}
MAX_ARGUMENTS = 2048


class Status(enum.IntEnum):
    """Why the interpreter has returned. Its host first submits any commands, and can then call it again to go on."""

    DONE = 0
    BOUND = enum.auto()
    FAILED = enum.auto()
    PAUSED = enum.auto()  # so that the run can be stopped
    COMMIT = enum.auto()  # the last chance to stop it, as it is about to overwrite state
    SUBMIT = enum.auto()  # and nothing else
    GROW = enum.auto()  # the request is a slot, the bytes that it needs, and those that it must keep
    COPY = enum.auto()  # the request is a target and its device, a source and its device, and the bytes


class Register(enum.IntEnum):
    """The registers with a fixed meaning. The arrays and the parameters follow, and then a plan's own."""

    # The host sets these for each run.
    POSITION = 0  # of the next instruction
    POOL = enum.auto()  # the threads' shared words, or 0 to run on the calling thread alone
    PATIENCE = enum.auto()  # nanoseconds before a pause; 0 pauses after every kernel
    SLOTS = enum.auto()  # the address of a table of SlotWords
    COMMANDS = enum.auto()  # the address of room for a GPU's commands
    # These begin as 0.
    TASK = enum.auto()  # the first that an interrupted kernel has still to do
    FLOPS = enum.auto()
    QUEUED = enum.auto()  # words of commands
    QUEUED_WORK = enum.auto()
    CHECKPOINTS = enum.auto()  # that the run has passed
    FAILURE = enum.auto()  # its number, from 1
    BAD_INDEX = enum.auto()
    EXCEEDED_SIZE = enum.auto()
    # The host sets these once.
    ADDRESS = enum.auto()  # of the registers themselves
    DATA_OFFSET = enum.auto()  # where, within an object that stands for an array, the address of its data lies
    # The host gives the prologue its threads, and learns how many are worth using.
    THREADS = enum.auto()
    MEMORY = enum.auto()  # the bytes of working memory and outputs, as far as the prologue can tell
    LAST_LAUNCH = enum.auto()  # its position, for the profiler
    DEVICE = enum.auto()  # that the commands are for
    REQUEST = enum.auto()


FIRST_ARRAY = Register.REQUEST + 5


class SlotWord(enum.IntEnum):
    MEMORY = 0
    CAPACITY = enum.auto()  # -1 while it has none
    PEAK = enum.auto()  # the most that was asked for


# A command is a kernel, its number of groups, a count and the arguments.
COMMAND_HEAD = 3
COMMAND_WORDS = 1 << 15


class Failure(NamedTuple):
    kind: Literal["misfit", "index", "limit"]
    subject: str = ""  # the node, or the message


MISFIT = 1  # in the prologue, the call needs another plan; later, a measured size is not what the plan expected


class Port(NamedTuple):
    """An input that a device reads. On the CPU the register stands for an array, and on a GPU it holds its memory."""

    input: int
    device: int
    register: int


class Output(NamedTuple):
    name: str
    dtype: DType
    shape: list[int]  # registers; if it lies in a slot, the prologue gives only an exported program's bounds
    size: int  # a register, likewise, of bytes
    device: int
    register: int  # as for a Port; or else the run leaves there the number of the slot that holds it
    in_slot: bool = False  # as its size is measured
    replaces: int | None = None  # the input that it is, after any updates in place


class SlotInfo(NamedTuple):
    number: int  # the device is this modulo the number of devices
    size: int  # a register; for a dynamic slot, it is set only in an exported program
    is_dynamic: bool


@dataclass
class Executable:
    code: list[int] = field(default_factory=list)
    registers: list[int] = field(default_factory=list)  # their first values
    first_parameter: int = 0
    start: int = 0  # the position of the set-up
    rollback: int | None = None
    input_sizes: list[int] = field(default_factory=list)  # registers of bytes, in an exported program
    ports: list[Port] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    slots: list[SlotInfo] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=lambda: [Failure("misfit")])
    # The register of each of these. A kernel goes by its device and name, and a constant by its device and digest.
    kernels: dict[tuple[int, str], int] = field(default_factory=dict)
    constants: dict[tuple[int, str], int] = field(default_factory=dict)
    reports: dict[int, int] = field(default_factory=dict)  # for each GPU, where its kernels report a bad index
    symbols: dict[str, int] = field(default_factory=dict)
    launches: dict[int, int] = field(default_factory=dict)  # which step the instruction at each position runs
