"""The rules that turn gradients into new weights, as PyTorch defines them, and schedules for their rate."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

from strida import expr as E
from strida.errors import InputError
from strida.expr import Expr

Rate: TypeAlias = float | Callable[[int], float]  # a function gets the number of updates so far


def check_number(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise InputError(f"{name} must be at least 0{f' and below {below}' * (below < math.inf)}, not {value!r}")
    return float(value)


class Optimizer(ABC):
    rate: Rate

    @property
    @abstractmethod
    def moments(self) -> tuple[str, ...]:
        """The tensors that it keeps beside each weight. They start as zeros."""

    def coefficients(self, updates: int) -> dict[str, float]:
        """The numbers that change from update to update. They are inputs of the plan."""
        return {"rate": check_number("the rate", self.rate(updates) if callable(self.rate) else self.rate)}

    @abstractmethod
    def advance(self, weight: Expr, gradient: Expr, moments: Sequence[Expr]) -> list[Expr]:
        """The new moments."""

    @abstractmethod
    def apply(self, weight: Expr, gradient: Expr, moments: Sequence[Expr], given: Mapping[str, Expr]) -> Expr:
        """The new weight, from the new moments and the coefficients."""


@dataclass(frozen=True)
class SGD(Optimizer):
    rate: Rate = 1e-2
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        self.coefficients(0)
        check_number("momentum", self.momentum, 1)
        check_number("weight_decay", self.weight_decay)

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def advance(self, weight: Expr, gradient: Expr, moments: Sequence[Expr]) -> list[Expr]:
        return [velocity * self.momentum + _decayed(gradient, weight, self.weight_decay) for velocity in moments]

    def apply(self, weight: Expr, gradient: Expr, moments: Sequence[Expr], given: Mapping[str, Expr]) -> Expr:
        direction = _decayed(gradient, weight, self.weight_decay)
        for velocity in moments:
            direction = direction + velocity * self.momentum if self.nesterov else velocity
        return weight - direction * given["rate"]


@dataclass(frozen=True)
class Adam(Optimizer):
    rate: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for beta in self.betas:
            check_number("each of the betas", beta, 1)
        self.coefficients(0)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "square"

    def coefficients(self, updates: int) -> dict[str, float]:
        rate, (first, second) = super().coefficients(updates)["rate"], (1 - x ** (updates + 1) for x in self.betas)
        return {"stride": rate * math.sqrt(second) / first, "floor": self.eps * math.sqrt(second)}

    def advance(self, weight: Expr, gradient: Expr, moments: Sequence[Expr]) -> list[Expr]:
        return self._averaged(_decayed(gradient, weight, self.weight_decay), *moments)

    def _averaged(self, gradient: Expr, mean: Expr, square: Expr) -> list[Expr]:
        first, second = self.betas
        return [mean * first + gradient * (1 - first), square * second + gradient * gradient * (1 - second)]

    def apply(self, weight: Expr, gradient: Expr, moments: Sequence[Expr], given: Mapping[str, Expr]) -> Expr:
        mean, square = moments
        return weight - mean * given["stride"] / (E.sqrt(square) + given["floor"])


@dataclass(frozen=True)
class AdamW(Adam):
    """The decay shrinks the weights themselves, and stays out of the moments."""

    weight_decay: float = 1e-2

    def coefficients(self, updates: int) -> dict[str, float]:
        rate = Optimizer.coefficients(self, updates)["rate"]
        return super().coefficients(updates) | {"kept": 1 - rate * self.weight_decay}

    def advance(self, weight: Expr, gradient: Expr, moments: Sequence[Expr]) -> list[Expr]:
        return self._averaged(gradient, *moments)

    def apply(self, weight: Expr, gradient: Expr, moments: Sequence[Expr], given: Mapping[str, Expr]) -> Expr:
        return super().apply(weight * given["kept"], gradient, moments, given)


def _decayed(gradient: Expr, weight: Expr, decay: float) -> Expr:
    return gradient + weight * decay if decay else gradient


def cosine_schedule(rate: float, updates: int, warmup: int = 0) -> Callable[[int], float]:
    """Rises to `rate` during `warmup` updates, then falls along half a cosine to 0 after `updates` in all."""
    return _schedule(rate, updates, warmup, lambda done: (1 + math.cos(math.pi * done)) / 2)


def linear_schedule(rate: float, updates: int, warmup: int = 0) -> Callable[[int], float]:
    """Likewise, along a line."""
    return _schedule(rate, updates, warmup, lambda done: 1 - done)


def _schedule(rate: float, updates: int, warmup: int, share: Callable[[float], float]) -> Callable[[int], float]:
    check_number("warmup", warmup, check_number("updates", updates))

    def at(update: int) -> float:
        return rate * (
            (update + 1) / warmup if update < warmup else share(min((update - warmup) / (updates - warmup), 1))
        )

    return at
