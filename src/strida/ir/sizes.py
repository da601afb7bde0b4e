"""Symbolic sizes: polynomials with integer coefficients over symbols, quotients, minima and maxima.

Each carries a `hint`, its value in the call that is being compiled. Arithmetic keeps a canonical form, so `==`
says whether two sizes are equal for every call. To ask about this call only, see `strida.ir.guards`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from strida import tuning

# Lowering does the same few sums over and over.
_remembered = functools.lru_cache(maxsize=1 << 14, typed=True)
_LONGEST_TEXT = 120
_FEW_RIVALS = 3  # trying all pairs in a maximum would take longer than evaluating them
_FEW_TERMS = 16
_DEEPEST_PROOF = 8  # atoms replaced by their bounds; each may double the work

_serials = itertools.count()
_shown_as_numbers = ContextVar("shown_as_numbers", default=False)


@contextmanager
def shown_as_numbers() -> Iterator[None]:
    """Messages that are written in here give each size's value in this call. `str` still gives its formula."""
    token = _shown_as_numbers.set(True)
    try:
        yield
    finally:
        _shown_as_numbers.reset(token)


Function: TypeAlias = Literal["floor", "max", "min"]


@dataclass(frozen=True)
class Atom:
    """A factor that polynomial arithmetic cannot look into."""

    text: str
    hint: int
    # A "size" is at least 2, and a "value" read from an input is any integer. A "measured" one is set during a run.
    kind: Literal["size", "value", "measured"] | Function
    args: tuple[Size, ...] = ()
    typical: int = 0  # of a symbol; see `expected`
    low: Size | None = None  # what is certain of a measured symbol
    high: Size | None = None

    @property
    def bounds(self) -> tuple[Size | None, Size | None]:
        return self.low, self.high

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


def symbol(name: str, value: int, kind: Literal["size", "value"] = "size", typical: int = tuning.TYPICAL_LENGTH) -> Sym:
    return Sym({(Atom(name, value, kind, (), typical),): 1})


def measured_symbol(stem: str, low: Size | None, high: Size | None, typical: int | None = None) -> Sym:
    """A new symbol that a run will set. No call has given it a value yet, so its hint is only a guess."""
    if typical is None:
        typical = tuning.TYPICAL_LENGTH if high is None else min(max(expected(high) // 2, 2), tuning.TYPICAL_LENGTH)
    return Sym({(Atom(f"#{stem}{next(_serials)}", typical, "measured", (), typical, low, high),): 1})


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
    return _extreme("max", 1, sizes)


def minimum(sizes: Iterable[Size]) -> Size:
    return _extreme("min", -1, sizes)


def _extreme(kind: Function, sign: int, sizes: Iterable[Size]) -> Size:
    ordered = sorted(set(sizes), key=lambda size: (-sign * hint(size), str(size)))
    rivals: list[Size] = []
    for size in ordered:
        if not any(never_negative(sign * (rival - size)) for rival in rivals[:_FEW_RIVALS]):
            rivals.append(size)
    if len(rivals) == 1 or (len(rivals) == 2 and never_negative(sign * (rivals[1] - rivals[0]))):
        return rivals[-1]
    return _function(kind, f"{kind}({', '.join(map(str, rivals))})", hint(rivals[0]), tuple(rivals))


@_remembered
def never_negative(size: Size, depth: int = _DEEPEST_PROOF) -> bool:
    """Whether `size >= 0` is certain. False only means that the simple arguments here do not show it."""
    if isinstance(size, int):
        return size >= 0
    least = 0
    for atoms, factor in size.terms.items():
        if atoms and (factor < 0 or not all(_atom_never_negative(atom) for atom in atoms)):
            break
        least += factor * math.prod(2 if atom.kind == "size" else 0 for atom in atoms)
    else:
        if least >= 0:
            return True
    return depth > 0 and varies_in_run(size) and _bounds_show_it(size, depth - 1)


def _atom_never_negative(atom: Atom) -> bool:
    if atom.args:
        return (any if atom.kind == "max" else all)(map(never_negative, atom.args))
    return atom.kind == "size" or (atom.low is not None and never_negative(atom.low))


def _bounds_show_it(size: Sym, depth: int) -> bool:
    """Puts the bounds of one atom in its place. It takes the outermost, so that what lies inside can cancel."""
    atom = max((atom for atoms in size.terms for atom in atoms if _varies(atom)), key=lambda x: (_nesting(x), x))
    if any(atoms.count(atom) > 1 for atoms in size.terms):
        return False
    rest = _canonical({atoms: factor for atoms, factor in size.terms.items() if atom not in atoms})
    slope = (size - rest) // Sym({(atom,): 1})
    rising = never_negative(slope, depth)
    if not rising and not never_negative(-slope, depth):
        return False
    match atom:
        case Atom(kind="floor", args=(top, int(divisor))) if divisor > 0:
            return never_negative(slope * (top - rising * (divisor - 1)) + rest * divisor + divisor - 1, depth)
        case Atom(kind="max" | "min"):
            one_will_do = rising == (atom.kind == "max")
            return (any if one_will_do else all)(never_negative(slope * arg + rest, depth) for arg in atom.args)
    bound = atom.low if rising else atom.high
    return bound is not None and never_negative(slope * bound + rest, depth)


@_remembered
def _nesting(atom: Atom) -> int:
    parts = [size for size in (*atom.args, atom.low, atom.high) if isinstance(size, Sym)]
    return 1 + max((_nesting(inner) for size in parts for atoms in size.terms for inner in atoms), default=0)


@_remembered
def symbols_in(size: Size) -> frozenset[Atom]:
    found: frozenset[Atom] = frozenset()
    for atom in {atom for atoms in terms_of(size) for atom in atoms}:
        found = found.union(*map(symbols_in, atom.args)) if atom.args else found | {atom}
    return found


def varies_in_run(size: Size) -> bool:
    """Whether it depends on data or on a loop's counter, and not on the call's sizes alone."""
    return isinstance(size, Sym) and bool(measured_in(size))


@_remembered
def measured_in(size: Size) -> frozenset[Atom]:
    return frozenset(atom for atom in symbols_in(size) if atom.kind == "measured")


def _varies(atom: Atom) -> bool:
    return atom.kind == "measured" or any(map(varies_in_run, atom.args))


def evaluate(size: Size, values: Mapping[str, Any], done: dict[str, Any] | None = None) -> Any:
    """The values are integers, or arrays of them. So it takes maxima and quotients without branching."""
    if isinstance(size, int):
        return size
    result, done = 0, {} if done is None else done
    for atoms, factor in size.terms.items():
        for atom in atoms:
            if atom.args and atom.text not in done:
                args = (evaluate(arg, values, done) for arg in atom.args)
                done[atom.text] = functools.reduce(_FUNCTIONS[atom.kind], args)
            factor = factor * (done[atom.text] if atom.args else values[atom.text])
        result = result + factor
    return result


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floor": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "max": lambda a, b: a + (b - a) * (b > a),
    "min": lambda a, b: a + (b - a) * (b < a),
}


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


def _function(kind: Function, text: str, value: int, args: tuple[Size, ...]) -> Sym:
    if len(text) > _LONGEST_TEXT:  # nesting would make it grow without bound
        text = f"{kind}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if any(map(varies_in_run, args)):  # guesses that cancel would make a tensor look empty
        value = max(value, 2)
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
