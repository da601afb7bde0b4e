"""What the operating system gives this process, within the quotas of any container around it."""

from __future__ import annotations

import functools
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_core_quotas()])


@functools.cache
def _core_quotas() -> list[int]:
    """A part of a core counts for nothing: threads that spin would use up the quota and stall."""
    pairs = [*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [max(quota // period, 1) for quota, period in pairs]


@functools.cache
def available_memory() -> int:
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


def try_to_lock(file: IO[bytes]) -> bool:
    """Whether this open file now has the only lock on it. The lock ends with `unlock`, or with the process."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: IO[bytes]) -> None:
    """Closing it would not do, if a forked child has it open too."""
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
        owner.madvise(mmap.MADV_DONTNEED)
