"""Symbolic sizes: polynomials with integer coefficients over symbols, quotients and maxima.

Each carries a `hint`, its value in the call that is being compiled. Arithmetic keeps a canonical form, so `==`
says whether two sizes are equal for every call. To ask about this call only, see `strida.ir.guards`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

from strida import tuning

# Lowering does the same few sums over and over.
_remembered = functools.lru_cache(maxsize=1 << 14, typed=True)
_LONGEST_TEXT = 120
_FEW_RIVALS = 3  # trying all pairs in a maximum would take longer than evaluating them
_FEW_TERMS = 16

_shown_as_numbers = ContextVar("shown_as_numbers", default=False)


@contextmanager
def shown_as_numbers() -> Iterator[None]:
    """Messages that are written in here give each size's value in this call. `str` still gives its formula."""
    token = _shown_as_numbers.set(True)
    try:
        yield
    finally:
        _shown_as_numbers.reset(token)


@dataclass(frozen=True)
class Atom:
    """A factor that polynomial arithmetic cannot look into."""

    text: str
    hint: int
    # A "size" is at least 2, a "value" read from an input is any integer, a "counter" changes within a run.
    kind: Literal["size", "value", "counter", "floor", "max"]
    args: tuple[Size, ...] = ()
    typical: int = 0  # of a symbol; see `expected`

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


Monomial: TypeAlias = tuple[Atom, ...]


class Sym:
    """A size that is not a constant."""

    __slots__ = ("_hash", "hint", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.hint = sum(factor * math.prod(atom.hint for atom in atoms) for atoms, factor in terms.items())
        self._hash = hash((self.hint, frozenset(terms.items())))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sym) and self._hash == other._hash and self.terms == other.terms)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the size {self} depends on the call; ask strida.ir.guards")

    def __repr__(self) -> str:
        return str(self.hint if _shown_as_numbers.get() else self)

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __str__(self) -> str:
        parts = [
            "*".join(([str(factor)] if factor != 1 or not atoms else []) + [atom.text for atom in atoms])
            for atoms, factor in sorted(self.terms.items(), reverse=True)
        ]
        return "+".join(parts).replace("+-", "-")

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, (int, Sym)) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, (int, Sym)) else NotImplemented

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def symbol(
    name: str, value: int, kind: Literal["size", "value", "counter"] = "size", typical: int = tuning.TYPICAL_LENGTH
) -> Sym:
    return Sym({(Atom(name, value, kind, (), 0 if kind == "counter" else typical),): 1})


def hint(size: Size) -> int:
    """The size in the call being compiled. Nothing may rest on it without a guard; for speed, use `expected`."""
    return size.hint if isinstance(size, Sym) else size


@_remembered
def expected(size: Size) -> int:
    """The size to tune for, at least 1 if it is open. It is the same whichever call came first."""
    if isinstance(size, int):
        return size
    return max(abs(evaluate(size, {atom.text: atom.typical for atom in symbols_in(size)})), 1)


def terms_of(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Sym):
        return size.terms
    return {(): size} if size else {}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result


def running_totals(sizes: Sequence[Size]) -> list[Size]:
    """0 and the sum up to each size. Long sums are sealed in atoms, or n open sizes would make n * n terms."""
    if len(set(sizes)) <= _FEW_TERMS or all(isinstance(size, int) for size in sizes):
        return list(itertools.accumulate(sizes, initial=0))
    groups = [running_totals(sizes[first : first + _FEW_TERMS]) for first in range(0, len(sizes), _FEW_TERMS)]
    *starts, end = running_totals([_sealed(group[-1]) for group in groups])
    return [*(start + within for start, group in zip(starts, groups, strict=True) for within in group[:-1]), end]


def _sealed(size: Size) -> Size:
    return size if isinstance(size, int) else _function("max", f"({size!s})", size.hint, (size,))


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def maximum(sizes: Iterable[Size]) -> Size:
    """The largest of `sizes` in every call."""
    rivals: list[Size] = []
    for size in sorted(set(sizes), key=lambda size: (-hint(size), str(size))):
        if not any(never_negative(rival - size) for rival in rivals[:_FEW_RIVALS]):
            rivals.append(size)
    if len(rivals) == 1:
        return rivals[0]
    return _function("max", f"max({', '.join(map(str, rivals))})", hint(rivals[0]), tuple(rivals))


@_remembered
def never_negative(size: Size) -> bool:
    """Whether `size >= 0` is certain. False only means that the simple argument here does not show it."""
    if isinstance(size, int):
        return size >= 0
    least = 0
    for atoms, factor in size.terms.items():
        if atoms and (factor < 0 or not all(_atom_never_negative(atom) for atom in atoms)):
            return False
        least += factor * math.prod(2 if atom.kind == "size" else 0 for atom in atoms)
    return least >= 0


def _atom_never_negative(atom: Atom) -> bool:
    return atom.kind != "value" and all(never_negative(arg) for arg in atom.args)


@_remembered
def symbols_in(size: Size) -> frozenset[Atom]:
    found: frozenset[Atom] = frozenset()
    for atom in {atom for atoms in terms_of(size) for atom in atoms}:
        found = found.union(*map(symbols_in, atom.args)) if atom.args else found | {atom}
    return found


@_remembered
def varies_in_run(size: Size) -> bool:
    return isinstance(size, Sym) and any(atom.kind == "counter" for atom in symbols_in(size))


def evaluate(size: Size, values: Mapping[str, int], done: dict[str, int] | None = None) -> int:
    if isinstance(size, int):
        return size
    result, done = 0, {} if done is None else done
    for atoms, factor in size.terms.items():
        for atom in atoms:
            if atom.args and atom.text not in done:
                args = [evaluate(arg, values, done) for arg in atom.args]
                if atom.kind == "max":
                    done[atom.text] = max(args)
                else:
                    done[atom.text] = args[0] // args[1] if args[1] else 0
            factor *= done[atom.text] if atom.args else values[atom.text]
        result += factor
    return result


@_remembered
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if that is a whole number in every call, by polynomial long division."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    divisor_atoms, divisor_factor = _leading(b)
    quotient: Size = 0
    while a != 0:
        atoms, factor = _leading(a)
        rest = list(atoms)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor_factor:
            return None
        term = _canonical({tuple(rest): factor // divisor_factor})
        quotient, a = quotient + term, a - term * b
    return quotient


@_remembered
def _add(a: Sym, b: Size) -> Size:
    terms = dict(a.terms)
    for atoms, factor in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _canonical(terms)


@_remembered
def _multiply(a: Sym, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, p in a.terms.items():
        for right, q in terms_of(b).items():
            atoms = tuple(sorted(left + right)) if right else left
            terms[atoms] = terms.get(atoms, 0) + p * q
    return _canonical(terms)


def _function(kind: Literal["floor", "max"], text: str, value: int, args: tuple[Size, ...]) -> Sym:
    if len(text) > _LONGEST_TEXT:  # nesting would make it grow without bound
        text = f"{kind}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return Sym({(Atom(text, value, kind, args),): 1})


def _leading(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def _canonical(terms: dict[Monomial, int]) -> Size:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return _interned(Sym(terms)) if any(terms) else terms.get((), 0)


@_remembered
def _interned(size: Sym) -> Sym:
    """The first equal size, as the same object compares much faster."""
    return size


@_remembered
def _floor(a: Size, b: Size) -> Size:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    whole: Size = 0
    if isinstance(b, int) and b > 0:
        whole = _canonical({atoms: factor // b for atoms, factor in terms_of(a).items()})
        a = a - whole * b
        if isinstance(a, int):
            return whole
        common = math.gcd(b, *(factor for atoms, factor in a.terms.items() if atoms))
        a, b = _canonical({atoms: factor // common for atoms, factor in a.terms.items()}), b // common
        # Strided layers nest quotients: ((x // p) + c) // b is (x + c * p) // (p * b).
        match [(atoms, factor) for atoms, factor in terms_of(a).items() if atoms]:
            case [((Atom(kind="floor", args=(inner, int(p))),), 1)] if p > 0:
                return whole + _floor(inner + terms_of(a).get((), 0) * p, p * b)
    value = hint(a) // hint(b) if hint(b) else 0
    return whole + _function("floor", f"floor(({a!s})/({b!s}))", value, (a, b))
