"""What generated code asks of its target's operating system. Android has had each of these since before API 24."""

from __future__ import annotations

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, U8, Builder, Type, Value

_CLOCK_REALTIME = 0  # the one clock that has the same number everywhere


def clock(k: Builder, target: Target) -> Value:
    """Nanoseconds, which may wrap around."""
    if target.system == "windows":
        ticks = k.array(I64, 1)
        k.effect("call", (ticks,), "GetSystemTimePreciseAsFileTime")
        return ticks.load() * 100
    time = k.array(Type("i", 8 * target.pointer_bytes), 2)
    k.emit("call", I32, (k.value(_CLOCK_REALTIME, I32), time), "clock_gettime")
    return time.load().cast(I64) * 1_000_000_000 + (time + 1).load().cast(I64)


def elapsed(k: Builder, target: Target, start: Value) -> Value:
    change = clock(k, target) - start
    return k.max(change, -change)  # someone may set the clock back


def offer_core(k: Builder, target: Target) -> None:
    k.emit("call", I32, (), "SwitchToThread" if target.system == "windows" else "sched_yield")


def null(k: Builder) -> Value:
    return k.value(0).cast(U8.pointer)


class PosixThreads:
    """Each argument is a pointer to the system's object, for which 128 bytes are enough."""

    def __init__(self, k: Builder) -> None:
        self.k = k

    def _call(self, name: str, *args: Value) -> Value:
        return self.k.emit("call", I32, args, f"pthread_{name}")

    def initialize(self, mutex: Value, condition: Value) -> Value:
        """Whether that worked. Both are zeros beforehand."""
        return (self._call("mutex_init", mutex, null(self.k)) | self._call("cond_init", condition, null(self.k))).eq(0)

    def destroy(self, mutex: Value, condition: Value) -> None:
        self._call("cond_destroy", condition)
        self._call("mutex_destroy", mutex)

    def lock(self, mutex: Value) -> None:
        self._call("mutex_lock", mutex)

    def unlock(self, mutex: Value) -> None:
        self._call("mutex_unlock", mutex)

    def wait(self, condition: Value, mutex: Value) -> None:
        self._call("cond_wait", condition, mutex)

    def wake_all(self, condition: Value) -> None:
        self._call("cond_broadcast", condition)

    def start(self, handle: Value, routine: Value, argument: Value) -> Value:
        """Whether that worked."""
        return self._call("create", handle, null(self.k), routine, argument).eq(0)

    def join(self, handle: Value) -> None:
        self._call("join", handle.cast(U8.pointer.pointer).load(), null(self.k))


class WindowsThreads:
    """Likewise."""

    def __init__(self, k: Builder) -> None:
        self.k, self.forever, self.no_flags = k, k.value(-1, I32), k.value(0, I32)

    def initialize(self, mutex: Value, condition: Value) -> Value:
        return self.no_flags.eq(0)  # zeros are what both begin as

    def destroy(self, mutex: Value, condition: Value) -> None:
        """Neither holds anything."""

    def lock(self, mutex: Value) -> None:
        self.k.effect("call", (mutex,), "AcquireSRWLockExclusive")

    def unlock(self, mutex: Value) -> None:
        self.k.effect("call", (mutex,), "ReleaseSRWLockExclusive")

    def wait(self, condition: Value, mutex: Value) -> None:
        self.k.emit("call", I32, (condition, mutex, self.forever, self.no_flags), "SleepConditionVariableSRW")

    def wake_all(self, condition: Value) -> None:
        self.k.effect("call", (condition,), "WakeAllConditionVariable")

    def start(self, handle: Value, routine: Value, argument: Value) -> Value:
        k = self.k
        handle.store(k.emit("call", I64, (null(k), null(k), routine, argument, self.no_flags, null(k)), "CreateThread"))
        return handle.load().ne(0)

    def join(self, handle: Value) -> None:
        self.k.emit("call", I32, (handle.load(), self.forever), "WaitForSingleObject")
        self.k.emit("call", I32, (handle.load(),), "CloseHandle")


def threads_of(k: Builder, target: Target) -> PosixThreads | WindowsThreads:
    return WindowsThreads(k) if target.system == "windows" else PosixThreads(k)
