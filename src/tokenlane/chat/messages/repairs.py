"""Repairs that concern several messages, so that a template can write a whole conversation.

`arrange` makes the repairs that the template is known to need. `with_call_ids` and `take_turns` are
tried after a template has refused, and `LOSS_REPAIRS` after it has left a text out. So those cannot
change a prompt that is whole without them. None changes its argument, whose messages may be shared
through the message cache.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, compress, count, repeat, zip_longest
from operator import contains, itemgetter
from typing import NamedTuple

from tokenlane.chat.messages.normalise import (
    INSTRUCTING_ROLES,
    Content,
    as_content,
    as_parts,
    count_instructions,
)
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message, Traits
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, SLOT, split

# What a turn says when a template insists on one. Some templates refuse an empty string.
_FILLER = " "
_role_of = itemgetter("role")
Repair = Callable[[list[Message], Traits], list[Message]]


def arrange(
    messages: list[Message], traits: Traits, has_tools: bool, for_reply: bool = True
) -> list[Message]:
    """`for_reply` is false if the model will not go on from the last message."""
    if traits.tool_calls:
        messages = _arrange_calls(messages, traits)
    if traits.text_after_results and for_reply and messages[-1]["role"] == "tool":
        messages = _open_turn(messages)
    if not traits.late_system:
        messages = _instructions_in_place(messages, traits)
    if has_tools and traits.tools_need_system and not count_instructions(messages):
        messages = [{"role": "system", "content": as_content("", traits)}, *messages]
    return messages


def take_turns(messages: list[Message], traits: Traits) -> list[Message]:
    """The strictest order that templates ask for: a user, an assistant, a user, and so on.

    Calls and their results stand between those turns, and do not count as turns.
    """
    filler = as_content(_FILLER, traits)
    repaired: list[Message] = []
    due = "user"
    in_exchange = False
    for message in messages:
        if message["role"] == "tool" and not in_exchange:
            # A client that trims its history can leave a result whose call is gone.
            message = {"role": "user", "content": message["content"]}
        role = message["role"]
        if role not in ("user", "assistant"):
            repaired.append(message)
            continue
        in_exchange = "tool_calls" in message
        speaker = "assistant" if in_exchange else role
        if speaker != due:
            # Many templates drop the text beside a call, so none is merged into one.
            if repaired and repaired[-1]["role"] == role and not in_exchange:
                earlier = repaired.pop()
                content = _joined([earlier["content"], message["content"]])
                message = earlier | message | {"content": content}
            else:
                # Mistral's templates list the tools at each message that equals the last user's.
                repaired.append({"role": due, "content": filler, "place": len(repaired)})
        if not (in_exchange or message["content"]):
            message = message | {"content": filler}
        repaired.append(message)
        due = "assistant" if in_exchange or role == "user" else "user"
    return repaired


def with_call_ids(messages: list[Message]) -> list[Message]:
    """A call and its result get the same id, where either has none.

    New ids are counted from the start, so a conversation keeps them as it grows.
    """
    given = {message.get("tool_call_id") for message in messages}
    given |= {call.get("id") for message in messages for call in message.get("tool_calls", ())}
    # Some templates take only nine letters or digits.
    unused = (id_ for number in count() if (id_ := f"call{number:05}") not in given)
    linked = [dict(message) for message in messages]
    for exchange in _exchanges(linked):
        answers = iter(_answers(linked, exchange))
        for index in exchange.callers:
            calls = []
            for call in linked[index]["tool_calls"]:
                result = next(answers) or {}
                call_id = call.get("id") or result.get("tool_call_id") or next(unused)
                result["tool_call_id"] = result.get("tool_call_id") or call_id
                calls.append(call | {"id": call_id})
            linked[index]["tool_calls"] = calls
    return linked


def _arrange_calls(messages: list[Message], traits: Traits) -> list[Message]:
    """Every render comes here, so it runs no loop in Python until it has found a need."""
    callers = list(compress(messages, map(contains, messages, repeat("tool_calls"))))
    if not callers:
        return messages
    if _may_have_parallel_calls(messages, callers):
        if not traits.parallel_calls:
            messages = one_call_a_message(messages)
        elif not traits.call_ids:
            messages = _results_in_order(messages)
    if traits.call_notation:
        return [with_calls_as_text(message, traits.call_notation) for message in messages]
    writes_both = traits.calls_beside_text and traits.text_beside_calls
    if not writes_both and any(map(itemgetter("content"), callers)):
        return _text_before_calls(messages, traits)
    return messages


def _may_have_parallel_calls(messages: list[Message], callers: list[Message]) -> bool:
    if sum(map(len, map(itemgetter("tool_calls"), callers))) > len(callers):
        return True
    # Some agents send each of the calls in a message of its own.
    return len(callers) > 1 and "assistantassistant" in "".join(map(_role_of, messages))


class _Exchange(NamedTuple):
    """The indices of neighbouring messages with calls, and of the results that follow them."""

    callers: list[int]
    results: list[int]


def _exchanges(messages: list[Message]) -> list[_Exchange]:
    exchanges = []
    current = None
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            if current is None or current.callers[-1] != index - 1:
                current = _Exchange([], [])
                exchanges.append(current)
            current.callers.append(index)
        elif message["role"] == "assistant":
            current = None
        elif message["role"] == "tool" and current:
            current.results.append(index)
    return exchanges


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Where a template writes no ids, only its place tells the model which call a result is for."""
    ordered = list(messages)
    for exchange in _exchanges(messages):
        answers = filter(None, _answers(messages, exchange))
        for place, result in zip(exchange.results, answers, strict=True):
            ordered[place] = result
    return ordered


def _answers(messages: list[Message], exchange: _Exchange) -> list[Message | None]:
    """Each call's result, or None, and then any results that are left over.

    A result whose id is missing or unknown goes to the first call that has no result.
    """
    calls = [call for index in exchange.callers for call in messages[index]["tool_calls"]]
    results = [messages[index] for index in exchange.results]
    waiting: dict[object, list[int]] = {}
    for index in reversed(range(len(calls))):
        waiting.setdefault(calls[index].get("id"), []).append(index)
    waiting.pop(None, None)
    waiting.pop("", None)
    answers: dict[int, Message] = {}
    unknown = []
    for result in results:
        if indices := waiting.get(result.get("tool_call_id")):
            answers[indices.pop()] = result
        else:
            unknown.append(result)
    spare = iter(unknown)
    return [*(answers.get(index) or next(spare, None) for index in range(len(calls))), *spare]


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call becomes a message of its own, followed by its result."""
    replacements: dict[int, list[Message]] = {}
    for exchange in _exchanges(messages):
        singles = [single for index in exchange.callers for single in _split_calls(messages[index])]
        if len(singles) == 1:
            continue
        pairs = zip_longest(singles, _answers(messages, exchange))
        replacements |= {index: [] for index in (*exchange.callers, *exchange.results)}
        replacements[exchange.callers[0]] = list(filter(None, chain.from_iterable(pairs)))
    return [new for index, old in enumerate(messages) for new in replacements.get(index, [old])]


def _split_calls(message: Message) -> list[Message]:
    """The text and the reasoning stay with the first call."""
    first, *others = message["tool_calls"]
    content = message["content"]
    bare = {"role": "assistant", "content": None if content is None else content[:0]}
    return [message | {"tool_calls": [first]}, *(bare | {"tool_calls": [call]} for call in others)]


def _text_before_calls(messages: list[Message], traits: Traits) -> list[Message]:
    """For a template that writes either a message's text or its calls."""
    empty = as_content("", traits) if traits.calls_beside_text else None
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            split.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": empty}
        split.append(message)
    return split


def _open_turn(messages: list[Message]) -> list[Message]:
    """The assistant's text in the last turn becomes the reasoning before its next call.

    After any such text, the template would close the turn that the model has yet to finish.
    """
    start = len(messages)
    while start and messages[start - 1]["role"] in ("assistant", "tool"):
        start -= 1
    opened = messages[:start]
    said: list[str] = []
    for index, message in enumerate(messages[start:], start):
        if message["role"] == "tool" or type(message["content"]) is not str:
            opened.append(message)
            continue
        said += filter(None, (message.get("reasoning"), message["content"]))
        if "tool_calls" not in message and "tool_calls" in messages[index + 1]:
            continue
        if "tool_calls" in message:
            message = message | dict.fromkeys(REASONING_FIELDS, "\n\n".join(said)) | {"content": ""}
        opened.append(message)
        said = []
    return opened


def _instructions_in_place(messages: list[Message], traits: Traits) -> list[Message]:
    """For a template that reads one system message at the start, or none at all.

    A later one is not moved to the front, as that would change the ids of all that came before it.
    """
    opening = count_instructions(messages) if traits.system else 0
    rest = messages[opening:]
    placed = messages[:1] if opening else []
    if opening > 1:
        placed = [messages[0] | {"content": _joined([m["content"] for m in messages[:opening]])}]
    if set(map(_role_of, rest)).isdisjoint(INSTRUCTING_ROLES):
        return placed + rest
    for message in rest:
        if message["role"] not in INSTRUCTING_ROLES:
            placed.append(message)
        elif placed and placed[-1]["role"] == "tool" and not traits.user_after_results:
            result = placed.pop()
            placed.append(result | {"content": _joined([result["content"], message["content"]])})
        else:
            placed.append(message | {"role": "user"})
    return placed


def _instructions_in_last_turn(messages: list[Message], traits: Traits) -> list[Message]:
    """Mistral's templates write the system prompt there, but only if a user speaks last."""
    if not (traits.system_in_last_turn and count_instructions(messages)):
        return messages
    system, *rest = _instructions_in_place(messages, traits)
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users:
        return messages
    start = users.pop()
    while users and users[-1] == start - 1:
        start = users.pop()
    rest[start] = rest[start] | {"content": _joined([system["content"], rest[start]["content"]])}
    return rest


def _instructions_as_user(messages: list[Message], traits: Traits) -> list[Message]:
    return _instructions_in_place(messages, replace(traits, system=False))


def _in_turns(messages: list[Message], traits: Traits) -> list[Message]:
    """A system message that will become a user message takes its turn as one."""
    if not traits.late_system:
        messages = _instructions_in_place(messages, traits)
    return take_turns(messages, traits)


def _with_parts_joined(messages: list[Message], traits: Traits) -> list[Message]:
    """For a template that writes only one text part of a message. The first takes in the others."""
    joined = []
    for message in messages:
        parts = as_parts(message["content"] or "")
        texts = [part for part in parts if part["type"] == "text"]
        if len(texts) > 1:
            start = parts.index(texts[0])
            text = {"type": "text", "text": "\n".join(part["text"] for part in texts)}
            images = [part for part in parts[start:] if part["type"] != "text"]
            message = message | {"content": [*parts[:start], text, *images]}
        joined.append(message)
    return joined


# These are tried in order when a template leaves a text out. The smallest changes come first.
LOSS_REPAIRS: tuple[Repair, ...] = (
    lambda messages, _: with_call_ids(messages),
    _with_parts_joined,
    _instructions_in_place,
    _instructions_in_last_turn,
    _instructions_as_user,
    _text_before_calls,
    lambda messages, _: one_call_a_message(messages),
    _in_turns,
)


def _joined(contents: list[Content]) -> Content:
    """Texts are joined by blank lines, and lists of parts end to end."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(texts)
    return [part for content in contents for part in as_parts(content)]


def can_write_calls(reply_format: ReplyFormat) -> bool:
    if not reply_format.calls:
        return False
    return split(reply_format.calls[0]).body in ("call", "arguments", "keywords")


def with_calls_as_text(message: Message, reply_format: ReplyFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [_call_text(call, reply_format) for call in message["tool_calls"]]
    text = reply_format.separator.join(calls)
    if reply_format.call_lists:
        head, _, tail = split(reply_format.call_lists[0].removeprefix(AT_START))
        # In a format's notation a space is optional, and models write none here.
        text = head.replace(" ", "") + text + tail.replace(" ", "")
    written = {key: value for key, value in message.items() if key != "tool_calls"}
    return written | {"content": message["content"] + text}


def _call_text(call: Message, reply_format: ReplyFormat) -> str:
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    head, slot, tail = split(reply_format.calls[0].removeprefix(AT_START))
    if slot == "keywords":
        keywords = [f"{key}={_python_literal(value)}" for key, value in arguments.items()]
        body = f"({', '.join(keywords)})"
    elif slot == "call":
        whole = {reply_format.name_keys[0]: name, reply_format.argument_keys[0]: arguments}
        body = json.dumps(whole, ensure_ascii=False)
    else:
        body = json.dumps(arguments, ensure_ascii=False)
    slots = {"name": name, "id": call.get("id") or "0"}
    return SLOT.sub(lambda found: slots.get(found[1], ""), head) + body + tail


def _python_literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
