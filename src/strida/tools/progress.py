"""Long jobs say how far they are on the logger "strida.progress", which the command shows."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("strida.progress")


def counted(activity: str, items: Collection[T]) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        logger.info("%s: %d of %d", activity, number, len(items))
        yield item
