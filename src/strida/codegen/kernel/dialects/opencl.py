"""OpenCL C 1.2. Halves need no extension, as they are only loaded and stored."""

from __future__ import annotations

from collections.abc import Sequence

from strida.codegen.kernel.dialects import Memory
from strida.codegen.kernel.dialects.c import CDialect
from strida.codegen.kernel.ir import Type


class OpenCl(CDialect):
    prelude = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
float from_half(ushort x) { return vload_half(0, (half*)&x); }
ushort to_half(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }
"""
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def header(
        self, name: str, buffers: Sequence[Memory], shared: Sequence[Memory], arguments: int, threads: int
    ) -> list[str]:
        parameters = self.parameters(buffers, arguments, "restrict ")
        return [
            f"__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}({parameters}) {{",
            "  int thread = get_local_id(0), group = get_group_id(0);",
            *(f"  __local {self.type(x.element)} {x.name}[{x.shared}] __attribute__((aligned(16)));" for x in shared),
        ]

    def space(self, memory: Memory) -> str:
        return "__local " if memory.shared else "__global "

    def vector(self, words: Sequence[str]) -> str:
        return f"(uint{len(words)})({', '.join(words)})"

    def reinterpret(self, x: str, source: Type, target: Type) -> str:
        return f"as_{self.type(target)}({x})"

    def swap(self, name: str, memory: Memory, position: str, expected: str, new: str) -> str:
        return f"uint {name} = atomic_cmpxchg({self.words(memory, position, 1)}, {expected}, {new});"
