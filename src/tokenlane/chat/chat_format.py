"""One template on one tokenizer: everything that is learnt once and shared by its renders."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from tokenlane.chat.cache import NO_CACHE, SaltedCache, new_kind
from tokenlane.chat.declared_tools import TYPESCRIPT_VARIABLE, declared_tools
from tokenlane.chat.encoding.guard import Guard, MarkerFinder, find_control_tokens
from tokenlane.chat.encoding.segments import Caller, Segmenter, SegmentStore
from tokenlane.chat.learning.choose import learn_format, own_format
from tokenlane.chat.learning.samples import NAME, ONE_CALL, VALUE, Samples
from tokenlane.chat.media.slots import without_urls
from tokenlane.chat.messages.conversation import Conversation, InputReader
from tokenlane.chat.messages.losses import LossCheck
from tokenlane.chat.messages.named_ids import NamedIds
from tokenlane.chat.messages.normalise import as_content
from tokenlane.chat.messages.repairs import arrange, can_write_calls, take_turns, with_call_ids
from tokenlane.chat.messages.tool_forms import simpler_forms
from tokenlane.chat.templates.budget import Overrun, WrittenTools
from tokenlane.chat.templates.efforts import Efforts
from tokenlane.chat.templates.probe import REASONING_FIELDS, SIMPLE_TOOL, Message, Traits, probe
from tokenlane.chat.templates.template import WRITTEN_TOOLS, Template
from tokenlane.chat.turn_end import ending_at, find_turn_end
from tokenlane.errors import Avoidable, InvalidInput, TooMuchHistory
from tokenlane.prompt import Run, join_ids
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.core import Core

# A template that passes its bounds on more messages than this is not itself to blame.
_MANY_MESSAGES = 64
# Such a template may ask for calls in words of its own, and the model would then follow those.
_SPEAKS_OF_CALLS = re.compile("call|invoke", re.IGNORECASE)
_SWITCH = re.compile(r"/\w+")


class ChatFormat:
    def __init__(
        self, core: Core, store: SegmentStore, reply_format: ReplyFormat | None, source: str
    ) -> None:
        self.core = core
        self._cache = store.cache
        self._kind = new_kind()
        self._template = Template(source)
        self._writes_boundaries = "token_boundary" in self._template.names
        self._constants = {"documents": None, **core.info.named_tokens}
        traits = probe(self._template, self._constants)
        reply_format = reply_format or self._learn_format(traits)
        # The token that ends an assistant's turn. It ends a reply, whatever the configs say.
        self.turn_end = find_turn_end(core, self._template, traits, self._constants, reply_format)
        self.reply_format = ending_at(core, reply_format, self.turn_end)
        self.traits = _with_call_notation(traits, self.reply_format)
        self.named_ids = self._find_named_ids(traits)
        self.control_tokens = find_control_tokens(
            core, self._template, self.traits, self.reply_format
        )
        self.finder = MarkerFinder(self.control_tokens, self._template)
        # What the template looks for in a text. A plain word is rather the key of a message.
        sought = (text for text in self._template.sought if text.strip())
        self.sought = sorted(text for text in sought if not text.isidentifier())
        # Those of them, such as "/no_think", by which a message may change the generation prompt.
        self.switches = [text for text in self.sought if _SWITCH.fullmatch(text.strip())]
        tokens = self.control_tokens
        self._segmenter = Segmenter(core, store, tokens.all, tokens.in_turns)
        self._losses = LossCheck(self._template, self.traits, self._write_sample, self._tagged)
        self._efforts = Efforts(self._takes)

    def _learn_format(self, traits: Traits) -> ReplyFormat | None:
        info = self.core.info
        learnt = learn_format(self._template, traits, self._constants, info.tokenizer_config)
        if learnt.format or self._template.source in info.chat_templates.values():
            return learnt.format
        # Another template shows nothing of replies, and the model still writes as it was taught.
        own = own_format(info, traits.tools).format
        if own and _SPEAKS_OF_CALLS.search(self._template.source):
            return replace(own, calls=(), call_lists=())
        return own

    def _find_named_ids(self, traits: Traits) -> NamedIds | None:
        """None unless the template writes a call's name only as a part of its id."""
        form = self.reply_format.call_id if self.reply_format else ""
        if not ("{name}" in form and "{id}" in form):
            return None
        call = Samples(self._template, self._constants, traits).written(ONE_CALL)
        return NamedIds(form) if VALUE in call and NAME not in call else None

    def guard(self, clean: Iterable[object] = ()) -> Guard:
        """`clean` has messages and tools that are already known to need no tags."""
        return Guard(self.finder, clean)

    def reader(self, cache: SaltedCache) -> InputReader:
        return InputReader(self.traits, self._efforts, self.guard().needs_no_tag, cache, self._kind)

    def arranged(
        self, conversation: Conversation, traced: list[Message] | None = None
    ) -> list[Message]:
        """The messages in the order in which the template gets them."""
        has_tools = bool(conversation.tools)
        for_reply = conversation.add_generation_prompt
        messages = self._losses.repaired(traced or conversation.messages, conversation)
        messages = arrange(messages, self.traits, has_tools, for_reply)
        return self.named_ids.given_to(messages) if self.named_ids else messages

    def write(
        self, conversation: Conversation, guard: Guard, traced: list[Message] | None = None
    ) -> str:
        """The prompt's text, with the guard's tags still in it.

        `traced` is written in place of the messages. It is a copy with tags around its texts.
        """
        return "".join(self.write_pieces(conversation, guard, traced))

    def write_pieces(
        self, conversation: Conversation, guard: Guard, traced: list[Message] | None = None
    ) -> list[str]:
        messages = self.arranged(conversation, traced)
        tools = conversation.tools
        variables = conversation.variables
        if "documents" in variables and "documents" not in self._template.names:
            raise InvalidInput(
                "This chat template lacks documents: it would ignore them. Put them in a message.",
                param="documents",
            )
        if self.traits.images:
            messages = list(map(without_urls, messages))
        cache = SaltedCache(self._cache, conversation.salt)
        declared: dict[str, Any] = {}
        if tools and self.reads(TYPESCRIPT_VARIABLE):
            declared = declared_tools(tools, guard, conversation.trusted, cache, self._kind)
            tools = declared["tools"]
        elif tools and guard.is_cached(tools):
            declared[WRITTEN_TOOLS] = cache.one("tojson", id(tools), partial(WrittenTools, tools))
        elif tools and not conversation.trusted:
            tools = guard.value(tools)
        if not conversation.trusted:
            messages = guard.messages(messages)
            # A template cannot print a variable's name, and a tag in it would hide the variable.
            variables = {name: guard.value(value) for name, value in variables.items()}
        if conversation.continue_final_message:
            sentinel = f"{secrets.randbits(90)} "
            messages = [*messages[:-1], _with_sentinel(messages[-1], sentinel)]
        given: dict[str, Any] = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        if self._writes_boundaries:
            given["token_boundary"] = guard.boundary()
        try:
            pieces = self._run(self._constants | declared | variables | given, cache)
        except InvalidInput as error:
            if isinstance(error, Overrun) and len(messages) > _MANY_MESSAGES:
                raise TooMuchHistory(
                    f"This chat template cannot write {len(conversation.messages)} messages within "
                    "its bounds.",
                    'Drop older turns, or pass overflow="drop_oldest".',
                    option="overflow",
                    param="messages",
                ) from None
            raise InvalidInput(guard.untag(str(error))[0], param=error.param) from None
        if conversation.continue_final_message:
            return [_cut_at("".join(pieces), sentinel)]
        return pieces

    def encode_unrepaired(
        self, messages: list[Message], variables: dict[str, Any], trusted: bool
    ) -> list[int]:
        """The ids of messages that are no conversation, such as a query and a document."""
        guard = self.guard()
        if not trusted:
            messages = guard.messages(messages)
            variables = guard.value(variables)
        given = {"tools": None, "add_generation_prompt": False, **variables, "messages": messages}
        try:
            text = self._template.render(self._constants | given)
        except InvalidInput as error:
            raise InvalidInput(guard.untag(str(error))[0]) from None
        return join_ids(self.encode_tagged(text, guard, Caller(NO_CACHE, not trusted)))

    def reads(self, variable: str) -> bool:
        return variable in self._template.names

    def _tagged(self, messages: list[Message]) -> list[Message]:
        return self.guard().messages(messages)

    def _write_sample(
        self, messages: list[Message], has_tools: bool, variables: dict[str, Any]
    ) -> str | None:
        """None if the template refuses. The variables must have `add_generation_prompt`."""
        no_tools: list[Message] | None = [] if self.traits.needs_tool_list else None
        for_reply = variables["add_generation_prompt"]
        given = {
            "messages": arrange(messages, self.traits, has_tools, for_reply),
            "tools": [SIMPLE_TOOL] if has_tools else no_tools,
        }
        try:
            return "".join(self._run(self._constants | variables | given, NO_CACHE))
        except InvalidInput:
            return None

    def _takes(self, variables: dict[str, Any]) -> bool:
        user = {"role": "user", "content": as_content("?", self.traits)}
        variables = variables | {"add_generation_prompt": True}
        return self._write_sample([user], False, variables) is not None

    def _run(self, variables: dict[str, Any], cache: SaltedCache) -> list[str]:
        try:
            return self._template.pieces(variables, cache)
        except Overrun:
            raise
        except InvalidInput as error:
            return self._run_repaired(variables, cache, error)

    def _run_repaired(
        self, variables: dict[str, Any], cache: SaltedCache, refusal: InvalidInput
    ) -> list[str]:
        """For a conversation that the template has refused: the first form of it that renders."""

        def attempt(
            messages: list[Message], tools: list[Message] | None
        ) -> list[str] | InvalidInput:
            given = variables | {"messages": messages, "tools": tools}
            try:
                return self._template.pieces(given, cache)
            except Overrun:
                raise
            except InvalidInput as error:
                return error

        tools = variables["tools"]
        for form in simpler_forms(tools) if tools else ():
            if isinstance(outcome := attempt(variables["messages"], form), list):
                return outcome
        with_ids = with_call_ids(variables["messages"])
        in_turns = take_turns(with_ids, self.traits)
        for messages in [in_turns] if with_ids == variables["messages"] else [with_ids, in_turns]:
            for form in chain([tools], simpler_forms(tools) if tools else ()):
                if isinstance(outcome := attempt(messages, form), list):
                    return outcome
        if not tools:
            raise refusal
        # A tool that the template is known to take shows whether the messages are at fault.
        if isinstance(with_simple_tool := attempt(in_turns, [SIMPLE_TOOL]), InvalidInput):
            raise with_simple_tool
        raise InvalidInput(
            "This chat template lacks a way to write these tools' schemas. "
            f"Simplify them. {outcome}",
            param="tools",
        )

    def encode(
        self, pieces: list[str], conversation: Conversation, guard: Guard, reads_numbers: bool
    ) -> list[Run]:
        """The ids of a text that may have the guard's tags in it."""
        cache = SaltedCache(self._cache, conversation.salt)
        caller = Caller(cache, not conversation.trusted, reads_numbers)
        try:
            if guard.tag:
                return self.encode_tagged("".join(pieces), guard, caller)
            count = len(conversation.messages)
            return self._segmenter.encode_pieces(pieces, count, caller)
        except UnicodeEncodeError:
            conversation.check_strings()
            raise InvalidInput(
                "The chat template wrote half of a surrogate pair.", param="chat_template"
            ) from None

    def encode_tagged(self, tagged: str, guard: Guard, caller: Caller) -> list[Run]:
        runs = []
        for text in guard.cut_at_boundaries(tagged) if guard.tag else [tagged]:
            runs += self._segmenter.encode(*guard.untag(text), caller)
        return runs


def _with_call_notation(traits: Traits, reply_format: ReplyFormat | None) -> Traits:
    """Some templates offer tools and write results, but expect calls inside the content."""
    expects_text = traits.tools and traits.tool_results and traits.string_content
    if traits.tool_calls or not (expects_text and reply_format and can_write_calls(reply_format)):
        return traits
    return replace(
        traits,
        call_notation=reply_format,
        tool_calls=True,
        parallel_calls=True,
        calls_beside_text=True,
        object_arguments=True,
    )


def _with_sentinel(message: Message, sentinel: str) -> Message:
    """The sentinel shows where the message ends in the template's text.

    A message with reasoning and no content is continued inside its reasoning.
    """
    content = message["content"]
    if message.get("tool_calls"):
        raise _cannot_continue("has tool calls")
    if not content and message.get("reasoning"):
        return message | dict.fromkeys(REASONING_FIELDS, message["reasoning"] + sentinel)
    if type(content) is str:
        return message | {"content": content + sentinel}
    if content and content[-1]["type"] == "text":
        last = {"type": "text", "text": content[-1]["text"] + sentinel}
        return message | {"content": [*content[:-1], last]}
    return message | {"content": [*content, {"type": "text", "text": sentinel}]}


def _cut_at(text: str, sentinel: str) -> str:
    before, found, after = text.rpartition(sentinel.rstrip())
    if not found:
        raise _cannot_continue("does not appear in what this chat template writes")
    # The sentinel ends in a space. A template that trimmed it would have trimmed the text too.
    return before if after.startswith(" ") else before.rstrip()


def _cannot_continue(reason: str) -> InvalidInput:
    return Avoidable(
        f"The final message cannot be continued: it {reason}.",
        "Turn continue_final_message off.",
        option="continue_final_message",
        param="continue_final_message",
    )
