"""Offers tools to a model, and finds its calls of them in what it writes."""

from __future__ import annotations

import json
import re
import uuid
from typing import Any

from strida.errors import InputError
from strida.serve.fields import field

# Models wrap a call in tags (Hermes, Qwen), in a fence or in nothing (Llama, Mistral), alone or in a list.
_WRAPPING = re.compile(r"(?:\s|[,;]|</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|```(?:json)?)*")
MAY_BEGIN_A_CALL = re.compile(r"[<{\[`]")

_OFFER = """You can call these functions:
{}
To call one, answer with only <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""


class Tools:
    def __init__(self, request: dict[str, Any]) -> None:
        self.listed = field(request, "tools", list, [])
        functions = [field(tool, "function", dict) for tool in self.listed]
        self.schemas = {field(x, "name", str): field(x, "parameters", dict, {"type": "object"}) for x in functions}
        choice = field(request, "tool_choice", (str, dict), "auto")
        self.may_repeat = field(request, "parallel_tool_calls", bool, True)
        if isinstance(choice, dict):
            if (name := field(field(choice, "function", dict), "name", str)) not in self.schemas:
                raise InputError(f'"tool_choice" names {name!r:.100}, which is not among the tools')
            self.schemas = {name: self.schemas[name]}
        elif choice not in ("auto", "none", "required") or (choice == "required" and not functions):
            raise InputError('"tool_choice" must be "auto" or "none", or with tools "required" or one of them')
        if choice == "none":
            self.listed, self.schemas = [], {}
        self.is_forced = choice not in ("auto", "none")

    def schema_of_a_call(self) -> dict[str, Any]:
        """Each function's parameters get an identity, so that their references are to their own definitions."""
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"type": "object", **x, "$id": f"urn:tool:{n}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for n, (name, x) in enumerate(self.schemas.items())
        ]
        return {"anyOf": calls}

    def calls_in(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The words before the calls, and those in OpenAI's form. A text that does not end in calls is only words."""
        for start in (found.start() for found in MAY_BEGIN_A_CALL.finditer(text) if self.schemas):
            if calls := self._all_calls(text, start):
                return text[:start], calls if self.may_repeat else calls[:1]
        return text, []

    def _all_calls(self, text: str, place: int) -> list[dict[str, Any]]:
        calls = []
        while (place := _WRAPPING.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            try:
                value, place = json.JSONDecoder().raw_decode(text, place)
            except (ValueError, RecursionError):
                return []
            for call in value if isinstance(value, list) else [value]:
                if (
                    not isinstance(call, dict)
                    or not isinstance(name := call.get("name"), str)
                    or name not in self.schemas
                ):
                    return []
                given = call.get("arguments", call.get("parameters", {}))
                function = {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}
                calls.append({"id": uuid.uuid4().hex[:9], "type": "function", "function": function})  # Mistral's length
        return calls


def for_template(messages: list[Any]) -> list[dict[str, Any]]:
    """Templates know "system" and not "developer", and want the arguments of earlier calls as objects."""
    result = []
    for message in messages:
        role, calls = field(message, "role", str), []
        for call in field(message, "tool_calls", list, []):
            function = field(call, "function", dict)
            try:
                arguments = json.loads(field(function, "arguments", str, "") or "{}")
            except (ValueError, RecursionError):
                raise InputError("the arguments of an earlier tool call are not JSON") from None
            calls.append(call | {"function": {"name": field(function, "name", str), "arguments": arguments}})
        plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
        result.append(
            plain | {"role": "system" if role == "developer" else role} | ({"tool_calls": calls} if calls else {})
        )
    return result


def in_words(messages: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: the offer, the calls and their results as ordinary messages."""
    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            written = "".join(f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in calls)
            message = {"role": message["role"], "content": _text(message) + written}
        elif message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>{_text(message)}</tool_response>"}
        result.append(message)
    if not tools.listed:
        return result
    offer = _OFFER.format("\n".join(json.dumps(tool["function"]) for tool in tools.listed))
    own = f"{_text(result.pop(0))}\n\n" if result[0]["role"] == "system" else ""
    return [{"role": "system", "content": own + offer}, *result]


def _text(message: dict[str, Any]) -> str:
    content = field(message, "content", (str, list), "")
    return content if isinstance(content, str) else "".join(field(part, "text", str) for part in content)
