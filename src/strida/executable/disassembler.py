"""An executable as text."""

from __future__ import annotations

from strida.executable.format import EXTRA_OPERANDS, FIRST_ARRAY, INSTRUCTION, Executable, Op, Register, Status

# The fields 0 to 3 are the operands as registers; c is the third as a plain number.
_FORMS = {
    Op.MULTIPLY_ADD: "{0} = {1} * {2} + {3}",
    Op.FLOOR: "{0} = {1} // {2}",
    Op.MAXIMUM: "{0} = max({1}, {2})",
    Op.MINIMUM: "{0} = min({1}, {2})",
    Op.FETCH: "{0} = word at {1} + {2}",
    Op.FETCH_BYTE: "{0} = byte at {1} + {2}",
    Op.SWAP: "swap {0}, {1}",
    Op.UNLESS_LESS: "unless {0} < {1} go to {c}",
    Op.REQUIRE: "require {0} <= {1}, else failure {c}",
    Op.RESERVE: "{0} = reserve {2} bytes in slot {1}",
    Op.LAUNCH: "launch {0}({arguments}) in {1} tasks",
    Op.ENQUEUE: "enqueue {0}({arguments}) in {1} groups",
}


def disassemble(executable: Executable, parameters: int) -> str:
    """A register that nothing sets is shown as its value."""
    code, instructions, position = executable.code, {}, 0
    while position < len(code):
        op, end = Op(code[position]), position + INSTRUCTION
        arguments: list[int] = []
        if op in EXTRA_OPERANDS:
            end += EXTRA_OPERANDS[op] + 1
            arguments = code[end : end + code[end - 1]]
        instructions[position] = op, code[position + 1 : position + INSTRUCTION], arguments
        position = end + len(arguments)

    written = [operands[0] for op, operands, _ in instructions.values() if _FORMS.get(op, "").startswith("{0} =")]
    names = {register: f"r{register}" for register in [*range(FIRST_ARRAY), *written, *executable.reports.values()]}
    names |= {register: f"array{register - FIRST_ARRAY}" for register in range(FIRST_ARRAY, executable.first_parameter)}
    names |= {executable.first_parameter + number: f"parameter{number}" for number in range(parameters)}
    names |= {register.value: register.name for register in Register}
    names |= {register: name for name, register in executable.symbols.items()}
    names |= {register: name for (_, name), register in executable.kernels.items()}
    names |= {register: f"constant_{digest[:6]}" for (_, digest), register in executable.constants.items()}
    shown = {register: str(value) for register, value in enumerate(executable.registers)} | names

    lines = []
    for position, (op, operands, arguments) in instructions.items():
        if op is Op.STOP:
            text = f"stop: {Status(operands[0]).name.lower()}"
        else:
            listed = ", ".join(shown[register] for register in arguments)
            text = _FORMS[op].format(*map(shown.get, operands), c=operands[2], arguments=listed)
        lines.append(f"{position:6}  {text.replace(' * 1 + ', ' + ').replace('= 1 * ', '= ').removesuffix(' + 0')}")
    return "\n".join(lines)
