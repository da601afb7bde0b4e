"""WGSL, for Vulkan and Metal. Its only optional feature here is 64-bit integers.

It has no 8- or 16-bit integers. They are computed with in 32 bits and cut back to size, and lie packed in memory as
they do everywhere else. To store one alone, a thread changes its part of the word atomically.
"""

from __future__ import annotations

from collections.abc import Sequence

from strida.codegen.kernel.dialects import OPERATORS, Dialect, Memory
from strida.codegen.kernel.ir import U32, Type

GRID_WIDTH = 1 << 15  # groups; one dimension of a dispatch may hold no more than 65,535

_FUNCTIONS = {"fabs": "abs", "rint": "round"}


class Wgsl(Dialect):
    """The last binding holds integers: the number of groups, and then the arguments."""

    # Infinities and NaN cannot be constants, and Metal's fast maths may drop whatever it sees using one. So they
    # take a bit from the number of groups, which the compiler cannot know to be 0.
    prelude = """\
fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits | (bitcast<u32>(integers[0][0]) >> 31u)); }
fn from_half(x: u32) -> f32 { return unpack2x16float(x).x; }
"""
    barrier = "workgroupBarrier();"
    forever = "loop"

    def header(
        self, name: str, buffers: Sequence[Memory], shared: Sequence[Memory], arguments: int, threads: int
    ) -> list[str]:
        lines = [
            f"@group(0) @binding({number}) var<storage, {'read_write' if x.written else 'read'}> "
            f"{x.name}: array<{self.cell(x)}>;"
            for number, x in enumerate(buffers)
        ]
        return [
            *lines,
            f"@group(0) @binding({len(buffers)}) var<uniform> integers: array<vec4<i32>, {arguments // 4 + 1}>;",
            *(f"var<workgroup> {x.name}: array<{self.cell(x)}, {x.bytes // _cell_bytes(x)}>;" for x in shared),
            f"@compute @workgroup_size({threads})",
            f"fn {name}(@builtin(local_invocation_index) inside: u32, @builtin(workgroup_id) grid: vec3<u32>) {{",
            f"  let thread = i32(inside); let group = i32(grid.y * {GRID_WIDTH}u + grid.x);",
            "  if (group >= integers[0][0]) { return; }",
            *(f"  let argument{n - 1} = integers[{n // 4}][{n % 4}];" for n in range(1, arguments + 1)),
        ]

    def type(self, type: Type) -> str:
        if type.kind == "b":
            return "bool"
        scalar = f"{type.kind}{max(type.bits, 32)}"
        return scalar if type.lanes == 1 else f"vec{type.lanes}<{scalar}>"

    def cell(self, memory: Memory) -> str:
        """The type of the array's own elements, which is as wide as all its accesses allow."""
        if memory.element.bits == 64:
            return self.type(memory.element)
        return "atomic<u32>" if memory.atomic else self.type(U32.wide(_cell_bytes(memory) // 4))

    def define(self, name: str, type: Type, expression: str) -> str:
        return f"let {name} = {expression};"

    def declare(self, name: str, type: Type, initial: str = "") -> str:
        return f"var {name}: {self.type(type)}{f' = {initial}' if initial else ''};"

    def integer(self, value: int, type: Type) -> str:
        if value == -(1 << 63):  # its magnitude has no literal
            return f"({self.integer(value + 1, type)} - 1li)"
        return f"{self.type(type)}({value})" if value < 0 else f"{value}{'l' * (type.bits == 64)}{type.kind}"

    def non_finite(self, value: float, type: Type) -> str:
        return super().non_finite(value, type).replace("bitcast<f32>", "float_of")

    def cast(self, x: str, source: Type, target: Type) -> str:
        if source.kind == "b":
            return f"select({self.literal(0, target)}, {self.literal(1, target)}, {x})"
        if "f" in (source.kind, target.kind):
            return f"{self.type(target)}({x})"
        resized = source._replace(bits=target.bits)
        if source.bits < target.bits == 64:  # in two parts, as Mesa 22 gets comparisons of a widened value wrong
            x = f"(({self.type(resized)}({x} >> 1u) << 1u) | {self.type(resized)}({x} & 1))"
        elif self.type(resized) != self.type(source):
            x = f"{self.type(resized)}({x})"
        return _cut(x if source.kind == target.kind else self.reinterpret(x, resized, target), target)

    def reinterpret(self, x: str, source: Type, target: Type) -> str:
        return f"bitcast<{self.type(target)}>({x})"

    def arithmetic(self, op: str, type: Type, args: Sequence[str]) -> str:
        a, b = args[0], args[-1]
        match op, type.kind:
            case "select", _:
                return f"select({b}, {args[1]}, {a})"
            case "neg", _:
                return f"-{a}"
            case "xor", "b":
                return f"{a} != {b}"
            case "rem", "i":  # Vulkan leaves its own undefined for negative numbers
                return f"({a} - {a} / {b} * {b})"
            case "shl" | "shr", _:
                b = f"({self.cast(b, type, U32)} & {max(type.bits, 32) - 1}u)"
        if op not in OPERATORS:
            return f"{_FUNCTIONS.get(op, op)}({', '.join(args)})"
        result = f"({a} {OPERATORS[op]} {b})"
        return _cut(result, type) if op in ("add", "sub", "mul", "div", "shl") else result

    def place(self, memory: Memory, position: str, further: int = 0) -> str:
        """The cell that holds an element, or one further on."""
        shift = (_cell_bytes(memory) * 8 // memory.element.bits).bit_length() - 1
        return f"{memory.name}[{f'({position} >> {shift}u)' if shift else position}{f' + {further}' * bool(further)}]"

    def load(self, memory: Memory, position: str) -> str:
        if memory.element.bits == 64:
            return self.place(memory, position)
        ((word, _),) = self.load_words(memory, position, 1)
        return self.from_word(word, _shift(memory, position), memory.element)

    def store(self, memory: Memory, position: str, value: str) -> str:
        place, type, shift = self.place(memory, position), memory.element, _shift(memory, position)
        if type.bits == 64:
            return f"{place} = {value};"
        word = self.to_word(value, shift, type)
        if type.bits == 32:
            return self.store_words(memory, position, [word])
        return f"atomicAnd(&{place}, ~({(1 << type.bits) - 1}u << {shift})); atomicOr(&{place}, {word});"

    def load_words(self, memory: Memory, position: str, count: int) -> list[tuple[str, int]]:
        width = _cell_bytes(memory) // 4
        places = [self.place(memory, position, further) for further in range(count // width)]
        return [(f"atomicLoad(&{place})" if memory.atomic else place, width) for place in places]

    def store_words(self, memory: Memory, position: str, words: Sequence[str]) -> str:
        width, stores = _cell_bytes(memory) // 4, []
        for further in range(len(words) // width):
            place, parts = self.place(memory, position, further), ", ".join(words[further * width :][:width])
            stores.append(
                f"atomicStore(&{place}, {parts});" if memory.atomic else f"{place} = {self.cell(memory)}({parts});"
            )
        return " ".join(stores)

    def swap(self, name: str, memory: Memory, position: str, expected: str, new: str) -> str:
        attempt = f"let old = atomicCompareExchangeWeak(&{self.place(memory, position)}, {expected}, {new});"
        done = f"old.exchanged || {name} != {expected}"  # it may also fail for no reason
        return f"var {name}: u32; loop {{ {attempt} {name} = old.old_value; if ({done}) {{ break; }} }}"


def _cell_bytes(memory: Memory) -> int:
    return 8 if memory.element.bits == 64 else 4 if memory.atomic else max(memory.narrowest, 4)


def _shift(memory: Memory, position: str) -> str:
    """How many bits into its word an element begins."""
    return f"((bitcast<u32>(i32({position})) * {memory.element.bits}u) & 31u)"


def _cut(x: str, type: Type) -> str:
    if type.bits >= 32:
        return x
    spare = 32 - type.bits
    return f"(({x} << {spare}u) >> {spare}u)" if type.kind == "i" else f"({x} & {(1 << type.bits) - 1}u)"
