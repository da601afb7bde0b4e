"""The keywords of `generate`, `stream` and `submit`, and their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypeAlias, TypedDict

from strida.errors import InputError, ModelError
from strida.runtime.inputs import nearest
from strida.runtime.run import Event

Stop: TypeAlias = str | int | Event

_LARGEST = 1e30  # of a number; logits are float32, and what is made of them must stay finite


class Options(TypedDict, total=False):
    """None stands for the model's own default."""

    max_tokens: int | None  # until the context is full, unless given
    temperature: float | None  # 0 takes the likeliest token
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None  # divides the logits of the tokens in the prompt and the reply
    presence_penalty: float | None  # is taken from the logits of the tokens in the reply
    frequency_penalty: float | None  # the same, for each time that they occur
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: Stop | Sequence[Stop] | None  # a string or a token id ends the reply; an event raises Stopped once it is set
    ignore_eos: bool | None
    logprobs: int | None  # how many of the likeliest tokens to report, beside the chosen one
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None  # for the chat template
    template_variables: Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    """Options that are checked, with the defaults filled in."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[Stop, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and bool(abs(value) <= _LARGEST)  # type: ignore[operator]


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        is_whole(token) and (_is_finite(bias) or bias == -math.inf) for token, bias in value.items()
    )


def _is_stop(value: Any) -> bool:
    return (isinstance(value, str) and value != "") or is_whole(value) or callable(getattr(value, "is_set", None))


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


_Rule: TypeAlias = tuple[str, Callable[[Any], bool], Callable[[Any], Any]]  # in words, as a test, and its plain form
_COUNT: _Rule = ("a whole number of 0 or more", lambda value: is_whole(value) and value >= 0, int)
_SHARE: _Rule = ("a number from 0 to 1", lambda value: _is_finite(value) and 0 <= value <= 1, float)
_NUMBER: _Rule = ("a number", _is_finite, float)
_DICT: _Rule = ("a dict", lambda value: isinstance(value, Mapping), dict)
_RULES: dict[str, _Rule] = {
    "max_tokens": _COUNT,
    "temperature": ("a number of 0 or more", lambda value: _is_finite(value) and value >= 0, float),
    "top_k": _COUNT,
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": ("a number above 0", lambda value: _is_finite(value) and value > 0, float),
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "logit_bias": ("a dict from token ids to numbers", _is_bias, dict),
    "seed": ("a whole number", is_whole, int),
    "stop": (
        "a string that is not empty, a token id, an event, or a list of those",
        lambda value: all(map(_is_stop, _listed(value))),
        _listed,
    ),
    "ignore_eos": ("True or False", lambda value: isinstance(value, bool), bool),
    "logprobs": _COUNT,
    "json_schema": _DICT,
    "tools": (
        "a list of dicts",
        lambda value: isinstance(value, list | tuple) and all(isinstance(tool, Mapping) for tool in value),
        list,
    ),
    "template_variables": _DICT,
}


def settle(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - _RULES.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}{nearest(min(unknown), _RULES)}")
    given = {name: value for name, value in options.items() if value is not None}
    values = {}
    for name, value in {**defaults, **given}.items():
        wanted, fits, plain = _RULES[name]
        if name == "top_k" and value == -1:  # as other engines spell "all"
            value = 0
        if not fits(value):
            if name in given:
                raise InputError(f"{name} must be {wanted}, not {value!r:.200}")
            raise ModelError(f"the model's default {name} must be {wanted}, not {value!r:.200}")
        values[name] = plain(value)
    if values.keys() & {"top_k", "top_p", "min_p"}:  # which would mean nothing without sampling
        values.setdefault("temperature", 1.0)
    return Settings(**values)
