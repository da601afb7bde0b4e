"""Generates the functions of the C header."""

from __future__ import annotations

from collections.abc import Sequence

from strida.codegen.kernel.ir import I32, I64, Builder, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.ir.dtypes import ALIGNMENT
from strida.tools.exporting import threads
from strida.tools.exporting.attempt import Attempt, copy
from strida.tools.exporting.linking import link
from strida.tools.exporting.package import Package, Status
from strida.tools.exporting.threads import fail_if, is_null

_WORDS = I64.pointer


def object_file(package: Package, prefix: str) -> bytes:
    attempts = [Attempt(package, plan).function() for plan in package.plans]
    public = {
        "measure": _measure(attempts),
        "run": _run(package, attempts),
        "reset": _reset(package),
        "pool_start": threads.start(package.target),
        "pool_stop": threads.stop(),
    }
    return link({f"{prefix}_{name}": function for name, function in public.items()}, package.target)


def _measure(attempts: Sequence[Function]) -> Function:
    """`int measure(state, inputs, outputs, int threads, size_t *workspace_bytes)`"""
    k = Builder([I64, _WORDS, _WORDS, I32, _WORDS], I32)
    state, inputs, outputs, thread_count, room = k.parameters
    fail_if(is_null(room) | (thread_count < 1) | (thread_count > threads.MAX_THREADS), Status.ERROR_ARGUMENT)
    nothing = k.value(0)
    _first_that_fits(k, attempts, [nothing, state, inputs, outputs, nothing, room, nothing, thread_count.cast(I64)])
    return emit(k, "measure")


def _run(package: Package, attempts: Sequence[Function]) -> Function:
    """`int run(weights, state, inputs, outputs, workspace, size_t workspace_bytes, pool)`"""
    k = Builder([I64, I64, _WORDS, _WORDS, I64, I64, I64], I32)
    weights, state, inputs, outputs, workspace, workspace_bytes, pool = k.parameters
    _check_weights(package, weights, state)
    fail_if(is_null(workspace), Status.ERROR_ARGUMENT)
    room, thread_count = k.variable(workspace_bytes), k.variable(1)
    with k.when(~is_null(pool)):
        thread_count.store(threads.count(pool.cast(_WORDS)))
    _first_that_fits(k, attempts, [weights, state, inputs, outputs, workspace, room, pool, thread_count.load()])
    return emit(k, "run_model")


def _reset(package: Package) -> Function:
    """`int reset(weights, state)`"""
    k = Builder([I64, I64], I32)
    weights, state = k.parameters
    _check_weights(package, weights, state)
    copy(k, state, weights + ALIGNMENT, package.state.size)
    k.give(k.value(Status.OK, I32))
    return emit(k, "reset")


def _check_weights(package: Package, weights: Value, state: Value) -> None:
    fail_if(is_null(weights) | (is_null(state) & (package.state.size > 0)), Status.ERROR_ARGUMENT)
    fail_if(weights.cast(_WORDS).load().ne(package.stamp), Status.ERROR_WEIGHTS)


def _first_that_fits(k: Builder, attempts: Sequence[Function], arguments: Sequence[Value]) -> None:
    for attempt in attempts:
        status = k.emit("call", I32, arguments, attempt)
        with k.when(status.ne(Status.ERROR_SIZES)):
            k.give(status)
    k.give(k.value(Status.ERROR_SIZES, I32))
