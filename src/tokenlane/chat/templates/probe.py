"""What a chat template can express, learnt by rendering small conversations and reading them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenlane.chat.templates.budget import Overrun
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput

Message = dict[str, Any]
# Words that no template writes by itself.
SYSTEM, USER, REPLY, NEXT = "Qsystem", "Quser", "Qreply", "Qnext"
_TOOL, _VALUE, _RESULT, _OTHER = "qtool", "Qvalue", "Qresult", "Qother"
_SHORT_ID, _LONG_ID = "abcDEF123", "call_0123456789abcdefghijklmn"
_RARE_ROLES = ("function", "ipython", "observation", "tool_results", "document", "model")
_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
SIMPLE_TOOL = {
    "type": "function",
    "function": {"name": _TOOL, "description": "A tool.", "parameters": _SCHEMA},
}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults are for a template that fails every probe: it is given all, and decides."""

    system: bool = True
    late_system: bool = True
    developer: bool = True
    other_roles: bool = True
    # Roles of its own, such as "ipython", when it drops unknown ones.
    extra_roles: frozenset[str] = frozenset()
    string_content: bool = True
    text_parts: bool = False
    images: bool = False
    reasoning: bool = False
    tools: bool = True
    tools_need_system: bool = False
    needs_tool_list: bool = False
    tool_calls: bool = True
    parallel_calls: bool = True
    calls_beside_text: bool = True
    reasoning_beside_text: bool = True
    object_arguments: bool = True
    string_arguments: bool = True
    long_call_ids: bool = True
    tool_results: bool = True
    results_need_name: bool = False
    # Renderings of user, assistant and user; of the first two alone; and of every probe.
    dialogue: str = ""
    finished: str = ""
    written: str = ""


def probe(template: Template, variables: Mapping[str, Any]) -> Traits:
    return _Prober(template, variables).traits()


class _Prober:
    """Each step keeps the shape of messages that worked, for the steps after it."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, variables
        self._written: list[str] = []
        self._parts = False
        self._no_tools: list[Message] | None = None

    def traits(self) -> Traits:
        for self._parts, self._no_tools in ((False, None), (True, None), (False, []), (True, [])):
            if USER in self._render([self._says("user", USER)]):
                break
        else:
            return Traits(tools="tools" in self._template.names)
        system, user = self._says("system", SYSTEM), self._says("user", USER)
        reply, follow_up = self._says("assistant", REPLY), self._says("user", NEXT)
        thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _OTHER)
        texts = [{"type": "text", "text": USER}, {"type": "text", "text": NEXT}]
        in_parts = self._render([{"role": "user", "content": texts}])
        dumped = any(f"{USER}{quote}}}" in in_parts for quote in "'\"")
        text_parts = USER in in_parts and NEXT in in_parts and not dumped
        with_image = self._render([{"role": "user", "content": [{"type": "image"}, *texts]}])
        two_systems = self._render([system, user, reply, self._says("system", _OTHER), follow_up])
        as_developer = self._render([self._says("developer", SYSTEM), user])
        return Traits(
            system=SYSTEM in self._render([system, user]),
            late_system=SYSTEM in two_systems and _OTHER in two_systems,
            # A template that writes out whatever role it is given was not trained on this one.
            developer=SYSTEM in as_developer and "developer" in self._template.literals,
            other_roles=(other_roles := self._takes_role("narrator")),
            extra_roles=frozenset(filter(self._takes_role, () if other_roles else _RARE_ROLES)),
            string_content=not self._parts,
            text_parts=text_parts,
            images=text_parts and USER in with_image and with_image.split() != in_parts.split(),
            reasoning=_OTHER in self._render([user, reply | thought], generation_prompt=False),
            needs_tool_list=self._no_tools is not None,
            **self._tool_traits(system, user),
            dialogue=self._render([user, reply, follow_up]),
            finished=self._render([user, reply], generation_prompt=False),
            written="\0".join(self._written),
        )

    def _tool_traits(self, system: Message, user: Message) -> dict[str, bool]:
        tools = [SIMPLE_TOOL]
        alone = _TOOL in self._render([user], tools)
        takes_tools = alone or _TOOL in self._render([system, user], tools)
        opening = [system, user] if takes_tools and not alone else [user]

        def exchange(
            *arguments: object,
            text: str | None = "",
            call_id: str = _SHORT_ID,
            named: bool = True,
            **fields: str,
        ) -> str:
            calls = [
                {"id": call_id, "type": "function", "function": {"name": _TOOL, "arguments": value}}
                for value in arguments
            ]
            result = self._says("tool", _RESULT) | {"tool_call_id": call_id}
            call = self._says("assistant", text) | {"tool_calls": calls, **fields}
            results = [result | {"name": _TOOL} if named else result] * len(calls)
            return self._render([*opening, call, *results], tools)

        as_object, as_string = {"key": _VALUE}, f'{{"key": "{_VALUE}"}}'
        empty = "" if _VALUE in exchange(as_object) + exchange(as_string) else None
        from_object, from_string = exchange(as_object, text=empty), exchange(as_string, text=empty)
        # Python's repr of a dict is a sign that the template expected JSON text.
        objects = _VALUE in from_object and not (
            repr(as_object) in from_object and as_string in from_string
        )
        first, second = (as_object, {"key": _OTHER}) if objects else (as_string, f'"{_OTHER}"')
        both = exchange(first, second, text=empty)
        results = _RESULT in (from_object if objects else from_string)
        return {
            "tools": takes_tools,
            "tools_need_system": takes_tools and not alone,
            "tool_calls": _VALUE in from_object + from_string,
            "parallel_calls": _VALUE in both and _OTHER in both,
            "calls_beside_text": _VALUE in exchange(first, text=REPLY),
            "reasoning_beside_text": bool(exchange(first, text=REPLY, thinking=_OTHER)),
            "object_arguments": objects,
            "string_arguments": _VALUE in exchange(f'{{"key": {_VALUE}', text=empty),
            "long_call_ids": bool(exchange(first, text=empty, call_id=_LONG_ID)),
            "tool_results": results,
            "results_need_name": _RESULT not in exchange(first, text=empty, named=False),
        }

    def _takes_role(self, role: str) -> bool:
        return _OTHER in self._render([self._says("user", USER), self._says(role, _OTHER)])

    def _says(self, role: str, text: str | None) -> Message:
        parts = self._parts and text is not None
        return {"role": role, "content": [{"type": "text", "text": text}] if parts else text}

    def _render(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        generation_prompt: bool = True,
    ) -> str:
        """Empty if the template fails."""
        given = {"messages": messages, "tools": tools or self._no_tools}
        try:
            text = self._template.render(
                {**self._variables, **given, "add_generation_prompt": generation_prompt}
            )
        except Overrun:
            raise InvalidInput(
                "The chat template runs past its bounds on a trivial conversation. Use another.",
                param="chat_template",
            ) from None
        except InvalidInput:
            return ""
        self._written.append(text)
        return text
