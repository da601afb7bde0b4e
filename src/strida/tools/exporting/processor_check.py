"""Generates the test of whether a processor has the instructions that an export uses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import BOOL, I32, I64, U8, U32, Builder, Type, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.system_calls import null
from strida.system import ARM_FEATURES, AT_HWCAP
from strida.tools.exporting.linking import global_variable, table, with_attributes

_EAX, _EBX, _ECX, _EDX = range(4)
_ANY_X86 = '"target-cpu"="x86-64" "target-features"="+xsave"'
_EXTENDED = 0x80000001
# By the leaf, the subleaf and the register of CPUID: the bit of each feature.
_CPUID = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED, 0, _ECX): {"lzcnt": 5},
}
_OSXSAVE = 27  # of leaf 1; the system then says in XCR0 which registers it saves
_SAVED_FOR_AVX, _SAVED_FOR_AVX512 = 0x06, 0xE0
_ARMV7_BITS = {"neon": (AT_HWCAP, 12), "vfp4": (AT_HWCAP, 16)}
_CPACR, _FPU_ACCESS = 0xE000ED88, 15 << 20  # the register and the bits by which a Cortex-M switches its FPU on

CHECKED = frozenset({"neon", *ARM_FEATURES, *(name for bits in _CPUID.values() for name in bits)})

# LLVM has no intrinsic for CPUID, and llvmlite can assemble only for the machine that it runs on.
_CPUID_CODE = {
    "push rbx": "53",
    "mov r8, rdx": "49 89 D0",
    "mov eax, edi": "89 F8",
    "mov ecx, esi": "89 F1",
    "cpuid": "0F A2",
    "mov [r8], eax": "41 89 00",
    "mov [r8 + 4], ebx": "41 89 58 04",
    "mov [r8 + 8], ecx": "41 89 48 08",
    "mov [r8 + 12], edx": "41 89 50 0C",
    "pop rbx": "5B",
    "ret": "C3",
}


def for_any_processor(function: Function, target: Target) -> Function:
    """For what runs before the test has passed. Only on x86 could LLVM use an extension for ordinary code."""
    return with_attributes(function, _ANY_X86) if target.is_x86 else function


def is_suitable(k: Builder, target: Target) -> Value:
    if target.is_wasm or target.cpu == "cortex-m3":  # the first is validated as it loads, and every core has the other
        return k.value(1, BOOL)
    if target.is_microcontroller:
        return k.emit("call", BOOL, (), _cortex_m4())
    passed = global_variable(k, "processor_has_passed")  # in a virtual machine, asking takes many microseconds
    with k.when(passed.load().eq(0)):
        passed.store(k.emit("call", I32, (), _test(target)))
    return passed.load().ne(0)


@functools.cache
def _test(target: Target) -> Function:
    k = Builder([], I32)
    test = _x86 if target.is_x86 else _apple if target.system == "apple" else _arm_linux
    for condition in test(k, target):
        with k.when(~condition):
            k.give(k.value(0, I32))
    k.give(k.value(1, I32))
    return for_any_processor(emit(k, "test_processor"), target)


def _has_all(word: Value, bits: Iterable[int]) -> Value:
    mask = functools.reduce(operator.or_, (1 << bit for bit in bits), 0)
    return (word & mask).eq(mask)


def _x86(k: Builder, target: Target) -> Iterable[Value]:
    """Each condition is computed only if those before it hold."""
    registers = k.array(U32, 4)

    def cpuid(leaf: int, subleaf: int, register: int) -> Value:
        k.effect("call", (k.value(leaf, U32), k.value(subleaf, U32), registers), _cpuid())
        return (registers + register).load()

    for (leaf, subleaf, register), bits in _CPUID.items():
        if needed := [bit for name, bit in bits.items() if name in target.features]:
            yield cpuid(leaf & 0x80000000, 0, _EAX) >= leaf
            yield _has_all(cpuid(leaf, subleaf, register), needed)
    if "avx" in target.features:
        yield _has_all(cpuid(1, 0, _ECX), [_OSXSAVE])
        wide = "avx512f" in target.features and target.system != "apple"  # which saves them once they are used
        saved = _SAVED_FOR_AVX | _SAVED_FOR_AVX512 * wide
        yield (k.emit("call", I64, (k.value(0, I32),), "llvm.x86.xgetbv") & saved).eq(saved)


def _cpuid() -> Function:
    """`void cpuid(uint32 leaf, uint32 subleaf, uint32 registers[4])`"""
    code = " ".join(_CPUID_CODE.values()).split()
    escaped = "".join(f"\\{byte}" for byte in code)
    text = f"""define void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers) #0 {_ANY_X86} {{
  call x86_64_sysvcc void @cpuid.code(i32 %leaf, i32 %subleaf, ptr %registers)
  ret void
}}
define internal x86_64_sysvcc void @cpuid.code(i32, i32, ptr) naked #0 prologue [{len(code)} x i8] c"{escaped}" {{
  unreachable
}}
"""
    return Function("cpuid", text, frozenset(), (), "void @cpuid(i32, i32, ptr)")


def _arm_linux(k: Builder, target: Target) -> Iterable[Value]:
    long = Type("u", 8 * target.pointer_bytes)
    for name, (word, bit, *_) in (ARM_FEATURES if target.is_arm else _ARMV7_BITS).items():
        if name in target.features:
            yield _has_all(k.emit("call", long, (k.value(word, long),), "getauxval"), [bit])


def _apple(k: Builder, target: Target) -> Iterable[Value]:
    """A system that is too old to know a setting leaves the answer as it was."""
    for name, (_, _, setting) in ARM_FEATURES.items():
        if name in target.features:
            answer, size, text = k.variable(1, I32), k.variable(4), table(k, [*setting.encode(), 0], U8)
            k.emit("call", I32, (text, answer, size, null(k), k.value(0)), "sysctlbyname")
            yield answer.load().ne(0)


def _cortex_m4() -> Function:
    """Whether it has an FPU, which comes with the DSP instructions, and that is on. Only privileged code may look."""
    text = f"""define i1 @has_fpu() #0 {{
  %control = call i32 @llvm.read_register.i32(metadata !{{!"control"}})
  %unprivileged = trunc i32 %control to i1
  br i1 %unprivileged, label %trust, label %look
trust:
  ret i1 true
look:
  %cpacr = load volatile i32, ptr inttoptr (i32 {_CPACR} to ptr)
  %access = and i32 %cpacr, {_FPU_ACCESS}
  %is_on = icmp ne i32 %access, 0
  ret i1 %is_on
}}
"""
    return Function("has_fpu", text, frozenset({"i32 @llvm.read_register.i32(metadata)"}), (), "i1 @has_fpu()")
