"""What a chat template can express, learnt by rendering small conversations and reading them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenlane.chat.templates.budget import Overrun
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput
from tokenlane.reply.formats.format import ReplyFormat

# A JSON object as a template reads it: a message, a content part, a call or a tool. Callers and
# templates add keys of their own, so it has no fixed shape.
Message = dict[str, Any]
# Clients and templates know a message's reasoning by any of these names.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Words that no template writes by itself.
SYSTEM = "Qsystem"
USER = "Quser"
REPLY = "Qreply"
NEXT = "Qnext"
_TOOL = "qtool"
_VALUE = "Qvalue"
_RESULT = "Qresult"
_OTHER = "Qother"
_SHORT_ID = "abcDEF123"
_OTHER_ID = "uvwXYZ789"
_LONG_ID = "call_0123456789abcdefghijklmn"
_RARE_ROLES = ("function", "ipython", "observation", "tool_results", "document", "model")
_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
SIMPLE_TOOL: Message = {
    "type": "function",
    "function": {"name": _TOOL, "description": "A tool.", "parameters": _SCHEMA},
}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template can write. Each flag is true if the template shows that thing to the model.

    The defaults are for a template that fails every probe. It is given everything as it comes.
    """

    system: bool = True
    # A system message that is not the first message.
    late_system: bool = True
    # It writes the system prompt in the last user's turn.
    system_in_last_turn: bool = False
    developer: bool = True
    # Any role at all. If not, `extra_roles` has the unusual ones that it knows, such as "ipython".
    other_roles: bool = True
    extra_roles: frozenset[str] = frozenset()
    string_content: bool = True
    text_parts: bool = False
    images: bool = False
    reasoning: bool = False
    tools: bool = True
    # It lists the tools only inside a system message.
    tools_need_system: bool = False
    # It fails unless `tools` is a list, even an empty one.
    needs_tool_list: bool = False
    tool_calls: bool = True
    parallel_calls: bool = True
    calls_beside_text: bool = True
    text_beside_calls: bool = True
    # Reasoning, text and a call in one message.
    reasoning_beside_text: bool = True
    # It writes the text of a message with calls only after their results.
    text_after_results: bool = False
    # It writes the text of a message with calls as reasoning, and so may remove it once it is old.
    text_as_reasoning: bool = False
    object_arguments: bool = True
    string_arguments: bool = True
    # It writes the ids of both calls and results, so their order does not matter.
    call_ids: bool = True
    long_call_ids: bool = True
    tool_results: bool = True
    results_need_name: bool = False
    # A user message can follow a result, and changes nothing that was written before it.
    user_after_results: bool = True
    # Set where the template writes no calls, and we write them into the content in this format.
    call_notation: ReplyFormat | None = None
    # A template asks for each of these two by setting a variable of that name.
    # A result's content comes as JSON text: its own if it is JSON, and otherwise a JSON string.
    results_as_json: bool = False
    # Content that came as parts stays so in every role, not only in a user's message.
    parts_in_any_role: bool = False
    # Every word that its source could use as a message's key.
    keys: frozenset[str] = frozenset()
    # What it writes for a user, an assistant and another user message.
    dialogue: str = ""
    # What it writes for a user and an assistant message, with no generation prompt.
    finished: str = ""
    # All that it wrote while it was probed.
    written: str = ""


def probe(template: Template, variables: Mapping[str, Any]) -> Traits:
    return _Prober(template, variables).traits()


class _Prober:
    """Each step keeps the shape of messages that worked, for the steps after it."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self._template = template
        self._variables = variables
        self._written: list[str] = []
        self._parts = False
        self._no_tools: list[Message] | None = None

    def traits(self) -> Traits:
        if not self._find_working_shape():
            return Traits(tools="tools" in self._template.names, keys=self._template.keys)
        system = self._says("system", SYSTEM)
        user = self._says("user", USER)
        reply = self._says("assistant", REPLY)
        follow_up = self._says("user", NEXT)
        thought = dict.fromkeys(REASONING_FIELDS, _OTHER)
        texts = [{"type": "text", "text": USER}, {"type": "text", "text": NEXT}]
        in_parts = self._render([{"role": "user", "content": texts}])
        # A template that expects a string prints the list of parts as Python would.
        dumped = any(f"{USER}{quote}}}" in in_parts for quote in "'\"")
        text_parts = USER in in_parts and NEXT in in_parts and not dumped
        with_image = self._render([{"role": "user", "content": [{"type": "image"}, *texts]}])
        two_systems = self._render([system, user, reply, self._says("system", _OTHER), follow_up])
        one_system = self._render([system, user, reply, follow_up])
        as_developer = self._render([self._says("developer", SYSTEM), user])
        other_roles = self._takes_role("narrator")
        traits = Traits(
            system=SYSTEM in self._render([system, user]),
            late_system=SYSTEM in two_systems and _OTHER in two_systems,
            system_in_last_turn=SYSTEM in one_system.partition(REPLY)[2],
            # A template that writes out whatever role it is given was not trained on this one.
            developer=SYSTEM in as_developer and "developer" in self._template.literals,
            other_roles=other_roles,
            extra_roles=frozenset(filter(self._takes_role, () if other_roles else _RARE_ROLES)),
            string_content=not self._parts,
            text_parts=text_parts,
            images=text_parts and USER in with_image and with_image.split() != in_parts.split(),
            reasoning=_OTHER in self._render([user, reply | thought], generation_prompt=False),
            needs_tool_list=self._no_tools is not None,
            results_as_json="results_as_json" in self._template.names,
            parts_in_any_role="parts_in_any_role" in self._template.names,
            keys=self._template.keys,
            dialogue=self._render([user, reply, follow_up]),
            finished=self._render([user, reply], generation_prompt=False),
        )
        traits = self._with_tool_traits(traits, system, user)
        return replace(traits, written="\0".join(self._written))

    def _find_working_shape(self) -> bool:
        """Some templates need content as a list of parts, and some need a list of tools."""
        no_tools: list[Message] | None
        for no_tools in (None, []):
            for parts in (False, True):
                self._no_tools = no_tools
                self._parts = parts
                if USER in self._render([self._says("user", USER)]):
                    return True
        return False

    def _with_tool_traits(self, traits: Traits, system: Message, user: Message) -> Traits:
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
            """What the template writes for a call with each of these arguments, and the results."""
            calls = [
                {"id": call_id, "type": "function", "function": {"name": _TOOL, "arguments": value}}
                for value in arguments
            ]
            result = self._says("tool", _RESULT) | {"tool_call_id": call_id}
            call = self._says("assistant", text) | {"tool_calls": calls, **fields}
            results = [result | {"name": _TOOL} if named else result] * len(calls)
            return self._render([*opening, call, *results], tools)

        as_object = {"key": _VALUE}
        as_string = f'{{"key": "{_VALUE}"}}'
        # Some templates write the calls only of a message whose content is null.
        with_empty = exchange(as_object) + exchange(as_string)
        with_null = exchange(as_object, text=None) + exchange(as_string, text=None)
        empty = None if _VALUE in with_null and _VALUE not in with_empty else ""
        from_object = exchange(as_object, text=empty)
        from_string = exchange(as_string, text=empty)
        # Python's repr of a dict is a sign that the template expected JSON text.
        objects = _VALUE in from_object and not (
            repr(as_object) in from_object and as_string in from_string
        )
        first = as_object if objects else as_string
        second = {"key": _OTHER} if objects else f'"{_OTHER}"'
        both = exchange(first, second, text=empty)
        results = _RESULT in (from_object if objects else from_string)
        with_text = exchange(first, text=REPLY)
        thought: dict[str, Any] = dict.fromkeys(REASONING_FIELDS, REPLY)
        with_thought = exchange(first, text=empty, **thought)
        caller = self._says("assistant", empty)
        function = {"name": _TOOL, "arguments": first}
        return replace(
            traits,
            tools=takes_tools,
            tools_need_system=takes_tools and not alone,
            tool_calls=_VALUE in from_object + from_string,
            parallel_calls=_VALUE in both and _OTHER in both,
            calls_beside_text=_VALUE in with_text,
            text_beside_calls=REPLY in with_text,
            reasoning_beside_text=bool(exchange(first, text=REPLY, thinking=_OTHER)),
            text_after_results=REPLY in with_text.partition(_RESULT)[2],
            text_as_reasoning=REPLY in with_text and with_text == with_thought,
            object_arguments=objects,
            string_arguments=_VALUE in exchange(f'{{"key": {_VALUE}', text=empty),
            call_ids=self._links_by_id(opening, caller, function),
            long_call_ids=bool(exchange(first, text=empty, call_id=_LONG_ID)),
            tool_results=results,
            results_need_name=_RESULT not in exchange(first, text=empty, named=False),
            user_after_results=self._keeps_history(opening, caller, function),
        )

    def _links_by_id(self, opening: list[Message], caller: Message, function: Message) -> bool:
        """Whether the text changes both if two calls swap their ids and if two results do."""

        def written(call_ids: tuple[str, str], result_ids: tuple[str, str]) -> str:
            calls = [{"id": id_, "type": "function", "function": function} for id_ in call_ids]
            results = [self._result(id_) for id_ in result_ids]
            return self._render([*opening, caller | {"tool_calls": calls}, *results], [SIMPLE_TOOL])

        if "results_in_order" in self._template.names:
            return False  # It writes ids, and asks for the calls' order all the same.
        ids = (_SHORT_ID, _OTHER_ID)
        swapped = (_OTHER_ID, _SHORT_ID)
        return written(ids, ids) not in (written(swapped, ids), written(ids, swapped))

    def _keeps_history(self, opening: list[Message], caller: Message, function: Message) -> bool:
        """Whether a user message after a result leaves the text up to that result as it was."""
        call = {"id": _SHORT_ID, "type": "function", "function": function}
        thought = dict.fromkeys(REASONING_FIELDS, _OTHER)
        history = [*opening, caller | thought | {"tool_calls": [call]}, self._result(_SHORT_ID)]
        before = self._render(history, [SIMPLE_TOOL]).partition(_RESULT)[0]
        after = self._render([*history, self._says("user", NEXT)], [SIMPLE_TOOL])
        return NEXT in after and after.startswith(before)

    def _result(self, call_id: str) -> Message:
        return self._says("tool", _RESULT) | {"tool_call_id": call_id, "name": _TOOL}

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
