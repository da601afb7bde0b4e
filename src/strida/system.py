"""All that differs between Linux, macOS and Windows: what this process may use, and how its files behave."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")

AT_HWCAP, AT_HWCAP2 = 16, 26
# By LLVM's name for each feature of AArch64 that Strida uses: Linux's word and bit for it, and Apple's name.
ARM_FEATURES = {
    "lse": (AT_HWCAP, 8, "hw.optional.arm.FEAT_LSE"),
    "fullfp16": (AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16"),
    "dotprod": (AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
}


def available_cores() -> int:
    """On Apple silicon, the performance cores: every kernel would wait for its parts on the others."""
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *_core_quotas()])
    if sys.platform == "win32":
        allowed, present = ctypes.c_size_t(), ctypes.c_size_t()
        _kernel32().GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(allowed), ctypes.byref(present))
        return allowed.value.bit_count() or os.cpu_count() or 1  # a process with over 64 processors has no mask
    return _sysctl("hw.perflevel0.physicalcpu") or os.cpu_count() or 1


@functools.cache
def _core_quotas() -> list[int]:
    """A part of a core counts for nothing: threads that spin would use up the quota and stall."""
    pairs = [*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [max(quota // period, 1) for quota, period in pairs]


@functools.cache
def available_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
        _kernel32().GlobalMemoryStatusEx(status)
        return int(status[1])
    quotas = [*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(quota for (quota,) in quotas)])


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that holds the process and sets a limit with them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = _CONTROL_GROUPS / (controllers and controller) / each
            with suppress(OSError):
                words = [word for file in files for word in (folder / file).read_text().split()]
                if words and all(word.isdecimal() for word in words):  # no limit is "max" or -1
                    yield list(map(int, words))


def cache_bytes() -> int | None:
    """One core's share of the second-level cache, if the system tells."""
    if sys.platform == "linux":
        return int(_CACHE_SIZE.read_text().strip().removesuffix("K")) << 10 if _CACHE_SIZE.exists() else None
    if sys.platform == "win32":
        records = (ctypes.c_uint32 * 8 * 4096)()  # of SYSTEM_LOGICAL_PROCESSOR_INFORMATION
        _kernel32().GetLogicalProcessorInformation(records, ctypes.byref(ctypes.c_uint32(ctypes.sizeof(records))))
        is_cache, level = 2, 2
        return next((int(x[5]) for x in records if (x[2], x[4] & 0xFF) == (is_cache, level)), None)
    shared = _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)
    return shared or _sysctl("hw.l2cachesize") or None


def arm_features() -> frozenset[str]:
    """What the system lets a process use. A core's name can promise more, as a Snapdragon's does of SVE."""
    if sys.platform == "darwin":
        return frozenset(name for name, (_, _, setting) in ARM_FEATURES.items() if _sysctl(setting))
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return frozenset(name for name, (word, bit, _) in ARM_FEATURES.items() if getauxval(word) >> bit & 1)
    return frozenset()


@functools.cache
def may_use_matrix_unit() -> bool:
    """Linux makes a process ask first, with arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18)))


def _sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has none of that name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value


def _kernel32() -> Any:
    return ctypes.CDLL("kernel32")


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def open_to_map(path: Path) -> IO[bytes]:
    """Opens it for reading, in a way that still lets it be replaced or deleted while it is mapped."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all = 7  # reading, writing and deleting
        handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
        return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")
    return path.open("rb")


def replace(draft: Path, target: Path) -> None:
    """In one step. Windows will not replace a mapped file but lets it be renamed, so there that takes two."""
    try:
        draft.replace(target)
    except PermissionError:
        if sys.platform != "win32" or not target.is_file() or not os.access(target, os.W_OK):
            raise
        aside = target.replace(draft.with_suffix(".old.tmp"))
        try:
            draft.replace(target)
        except BaseException:
            aside.replace(target)
            raise
        with suppress(OSError):
            aside.unlink()


def changed_at(descriptor: int) -> float:
    """When the file was last written. Only on Windows can a writer choose that time."""
    status = os.fstat(descriptor)
    return status.st_mtime if sys.platform == "win32" else status.st_ctime


def try_to_lock(file: IO[bytes]) -> bool:
    """Whether this open file now has the only lock on it. The lock ends with `unlock`, or with the process."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(file: IO[bytes]) -> None:
    """Closing it would not do, if a forked child has it open too."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)


def private_file_mappings() -> list[range]:
    """The addresses of mapped files that writes do not reach. Only Linux tells."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    found = re.findall(r"^(\w+)-(\w+) ...p \S+ \S+ [1-9]", lines, re.MULTILINE)  # the last field is the inode
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def drop_mapped_pages(array: Any) -> None:
    """If it lies in a file that is mapped read-only, it stops counting as the process's memory until next read."""
    owner = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    if owner is not None and memoryview(owner).readonly:
        drop_pages(owner, 0, len(owner))


def drop_pages(memory: mmap.mmap, start: int, size: int) -> None:
    if sys.platform != "win32":
        memory.madvise(mmap.MADV_DONTNEED, start, size)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # not every kernel maps files with them
            memory.madvise(mmap.MADV_HUGEPAGE)
