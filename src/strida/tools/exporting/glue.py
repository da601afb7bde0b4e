"""Generates the functions of the C header."""

from __future__ import annotations

from collections.abc import Sequence

from strida.codegen.kernel.ir import I32, I64, U8, Builder, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.ir.dtypes import ALIGNMENT
from strida.tools.exporting import threads
from strida.tools.exporting.attempt import Attempt, copy, size_type
from strida.tools.exporting.package import Package
from strida.tools.exporting.processor_check import for_any_processor
from strida.tools.exporting.statuses import Status, fail_if, is_null, require_processor

_POINTER = U8.pointer


def public_functions(package: Package) -> dict[str, Function]:
    target, attempts = package.target, [Attempt(package, plan).function() for plan in package.plans]
    public = {"measure": _measure(package, attempts), "run": _run(package, attempts), "reset": _reset(package)}
    if target.is_hosted:
        public |= {"pool_start": threads.start(target), "pool_stop": threads.stop(target)}
    return {name: for_any_processor(function, target) for name, function in public.items()}


def _measure(package: Package, attempts: Sequence[Function]) -> Function:
    """`int measure(state, inputs, outputs, int threads, size_t *workspace_bytes)`"""
    k = Builder([_POINTER, _POINTER, _POINTER, I32, size_type(package.target).pointer], I32)
    state, inputs, outputs, thread_count, room = k.parameters
    require_processor(k, package.target)
    fail_if(is_null(room) | (thread_count < 1) | (thread_count > threads.MAX_THREADS), Status.ERROR_ARGUMENT)
    nothing = k.value(0)
    _first_that_fits(k, attempts, [nothing, state, inputs, outputs, nothing, room, nothing, thread_count])
    return emit(k, "measure")


def _run(package: Package, attempts: Sequence[Function]) -> Function:
    """`int run(weights, state, inputs, outputs, workspace, size_t workspace_bytes, pool)`"""
    k = Builder([*[_POINTER] * 5, size_type(package.target), _POINTER], I32)
    weights, state, inputs, outputs, workspace, workspace_bytes, pool = k.parameters
    _check_weights(package, weights, state)
    fail_if(is_null(workspace), Status.ERROR_ARGUMENT)
    room, thread_count = k.variable(workspace_bytes), k.variable(1)
    if package.target.is_hosted:
        with k.when(~is_null(pool)):
            thread_count.store(threads.Pool(pool, package.target).count())
    _first_that_fits(k, attempts, [weights, state, inputs, outputs, workspace, room, pool, thread_count.load()])
    return emit(k, "run_model")


def _reset(package: Package) -> Function:
    """`int reset(weights, state)`"""
    k = Builder([_POINTER, _POINTER], I32)
    weights, state = k.parameters
    _check_weights(package, weights, state)
    copy(k, state, weights + ALIGNMENT, package.state.size)
    k.give(k.value(Status.OK, I32))
    return emit(k, "reset")


def _check_weights(package: Package, weights: Value, state: Value) -> None:
    require_processor(weights.builder, package.target)
    fail_if(is_null(weights) | (is_null(state) & (package.state.size > 0)), Status.ERROR_ARGUMENT)
    fail_if(weights.cast(I64.pointer).load().ne(package.stamp), Status.ERROR_WEIGHTS)


def _first_that_fits(k: Builder, attempts: Sequence[Function], arguments: Sequence[Value]) -> None:
    for attempt in attempts:
        status = k.emit("call", I32, [argument.cast(I64) for argument in arguments], attempt)
        with k.when(status.ne(Status.ERROR_SIZES)):
            k.give(status)
    k.give(k.value(Status.ERROR_SIZES, I32))
