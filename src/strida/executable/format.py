"""A plan as the runner takes it: instructions and registers, with no address in them."""

from __future__ import annotations

from dataclasses import dataclass, field

from strida.executable.interpreter import Register
from strida.ir.sizes import Size


@dataclass
class Assembly:
    """The registers are the fixed ones, one for each input and output, and then the rest in any order."""

    arrays: int
    code: list[int] = field(default_factory=list)
    registers: list[int] = field(default_factory=list)
    symbols: dict[str, int] = field(default_factory=dict)  # the register that each goes in, and likewise:
    kernels: dict[str, int] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)  # by digest
    failures: list[str] = field(default_factory=list)  # the node for each value of Register.FAILURE, from 1
    launches: dict[int, int] = field(default_factory=dict)  # which group the instruction at each position runs
    arena: Size = 0
    scratch: Size = 0
    largest_work: Size = 0


FAILURE_ADDRESS = len(Register)  # the register that points at Register.FAILURE
FIRST_ARRAY = FAILURE_ADDRESS + 1
