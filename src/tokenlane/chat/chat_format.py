"""One template on one tokenizer: everything that is learnt once and shared by its renders."""

import secrets
from typing import Any

from tokenlane.chat.conversation import Conversation
from tokenlane.chat.guard import Guard, Suspects
from tokenlane.chat.markers import find_markers
from tokenlane.chat.media.slots import without_urls
from tokenlane.chat.messages import REASONING_FIELDS, arrange
from tokenlane.chat.segments import Segmenter, SegmentStore
from tokenlane.chat.templates.budget import Overrun
from tokenlane.chat.templates.probe import SIMPLE_TOOL, Message, probe
from tokenlane.chat.templates.template import Template
from tokenlane.chat.tools import in_full
from tokenlane.errors import InvalidInput
from tokenlane.formats import ReplyFormat, detect_format
from tokenlane.id_runs import Run
from tokenlane.tokenizer.core import Core


class ChatFormat:
    def __init__(
        self, core: Core, store: SegmentStore, source: str, reply_format: ReplyFormat | None
    ) -> None:
        self.core, self._cache = core, store.cache
        # Stands for this chat format in cache keys, without keeping it alive.
        self.key = object()
        self._template = template = Template(source)
        self._constants = {"documents": None, **core.info.named_tokens}
        self.traits = probe(template, self._constants)
        self.reply_format = reply_format or detect_format(source, core.info.tokenizer_config)
        self.markers = find_markers(core, template, self.traits, self.reply_format)
        self.suspects = Suspects(self.markers, template)
        self._segmenter = Segmenter(core, store, self.markers.control)

    def guard(self) -> Guard:
        return Guard(self.suspects)

    def write(self, conversation: Conversation, guard: Guard) -> str:
        """The prompt's text, with the guard's marks still in it."""
        messages = arrange(conversation.messages, self.traits, bool(conversation.tools))
        tools, variables = conversation.tools, conversation.variables
        if "documents" in variables and "documents" not in self._template.names:
            raise InvalidInput(
                "This chat template lacks documents: it would ignore them. Put them in a message.",
                param="documents",
            )
        if self.traits.images:
            messages = list(map(without_urls, messages))
        if not conversation.trusted:
            if not conversation.harmless:
                messages, tools = guard.messages(messages), tools and guard.value(tools)
            variables = variables and guard.value(variables)
        if conversation.continue_final_message:
            end_mark = f"{secrets.randbits(90)} "
            messages = [*messages[:-1], _with_end_mark(messages[-1], end_mark)]
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            text = self._run(self._constants | variables | given, conversation.salt)
        except InvalidInput as error:
            raise InvalidInput(guard.unmark(str(error))[0], param=error.param) from None
        return _cut_at(text, end_mark) if conversation.continue_final_message else text

    def _run(self, variables: dict[str, Any], salt: str | None) -> str:
        try:
            return self._template.render(variables, self._cache, salt)
        except InvalidInput as error:
            if isinstance(error, Overrun) or not variables["tools"]:
                raise
        try:
            return self._template.render(
                variables | {"tools": list(map(in_full, variables["tools"]))}
            )
        except InvalidInput as error:
            self._template.render(
                variables | {"tools": [SIMPLE_TOOL]}
            )  # Or the fault is elsewhere.
            raise InvalidInput(
                "This chat template lacks a way to write these tools' schemas. Simplify them; a "
                f'list as a "type" is the usual cause. {error}',
                param="tools",
            ) from None

    def encode(
        self, marked: str, conversation: Conversation, guard: Guard
    ) -> tuple[str, list[Run]]:
        """The text without marks, and its ids."""
        text, forged = guard.unmark(marked)
        try:
            return text, self._segmenter.encode(
                text, forged, not conversation.trusted, conversation.salt
            )
        except UnicodeEncodeError:
            conversation.check_strings()
            raise InvalidInput(
                "The chat template wrote half of a surrogate pair.", param="chat_template"
            ) from None


def _with_end_mark(message: Message, mark: str) -> Message:
    """A message with reasoning and no content is continued inside its reasoning."""
    content = message["content"]
    if message.get("tool_calls"):
        raise _cannot_continue("has tool calls")
    if not content and message.get("reasoning"):
        return message | dict.fromkeys(REASONING_FIELDS, message["reasoning"] + mark)
    if type(content) is str:
        return message | {"content": content + mark}
    if content and content[-1]["type"] == "text":
        last = {"type": "text", "text": content[-1]["text"] + mark}
        return message | {"content": [*content[:-1], last]}
    return message | {"content": [*content, {"type": "text", "text": mark}]}


def _cut_at(text: str, mark: str) -> str:
    before, found, after = text.rpartition(mark.rstrip())
    if not found:
        raise _cannot_continue("does not appear in what this chat template writes")
    # The mark ends in a space. If the template trimmed that, it would have trimmed the text too.
    return before if after.startswith(" ") else before.rstrip()


def _cannot_continue(reason: str) -> InvalidInput:
    return InvalidInput(
        f"The final message cannot be continued: it {reason}. Turn continue_final_message off.",
        param="continue_final_message",
    )
