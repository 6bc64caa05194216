"""The stages of a render, in order: template, images, ids."""

from dataclasses import replace

from msgspec import structs

from tokenlane.chat.dialect import Dialect
from tokenlane.chat.extend import Bridge, end_tokens
from tokenlane.chat.fitting import TooLong
from tokenlane.chat.guard import Guard
from tokenlane.chat.ids import Run, join_ids
from tokenlane.chat.images.media import Media
from tokenlane.chat.images.slots import Slots, find_images
from tokenlane.chat.messages import normalise
from tokenlane.chat.probe import Message
from tokenlane.chat.prompt import Prompt, count_ids, new_prompt, request_of, runs_of
from tokenlane.chat.request import Request
from tokenlane.chat.tools import tools_for_template


def assemble(
    dialect: Dialect,
    request: Request,
    limit: int | None,
    tools: list[Message] | None,
    dropped: tuple[int, ...] = (),
) -> Prompt:
    """Raises `TooLong` if the prompt has more ids than `limit`."""
    guard = dialect.guard()
    marked = dialect.write(request, guard)
    if limit is not None and len(marked) > limit:
        length = len(guard.unmark(marked)[0])
        if (least := dialect.core.fewest_ids(length, limit)) > limit:
            raise TooLong(f"{length} characters, so at least {least} tokens,")
    text, runs, media = _encode(dialect, request, guard, marked, request.messages, limit)
    prompt = new_prompt(
        runs,
        text=text,
        media=media,
        tools=tools,
        reply_format=dialect.reply_format,
        dropped=dropped,
        _request=request,
    )
    if limit is not None and (count := count_ids(prompt)) > limit:
        raise TooLong(f"{count} tokens")
    return prompt


def assemble_without(
    dialect: Dialect,
    request: Request,
    limit: int | None,
    tools: list[Message] | None,
    dropped: range,
) -> Prompt:
    kept = request.messages[: dropped.start] + request.messages[dropped.stop :]
    return assemble(dialect, structs.replace(request, messages=kept), limit, tools, tuple(dropped))


def assemble_next(
    dialect: Dialect, prompt: Prompt, sampled: list[int], new: list[Message], keep_history: bool
) -> Prompt:
    core, guard = dialect.core, dialect.guard()
    end = core.spelling(sampled[-1]) if sampled else ""
    end = end if end in end_tokens(dialect) else ""
    table = core.vocabulary().bytes
    data = b"".join([table[i] for i in sampled[: len(sampled) - bool(end)] if i < len(table)])
    said = data.decode(errors="replace")

    bridge = Bridge(dialect, request_of(prompt) or _stand_in(dialect, prompt), said, end)
    request = bridge.request(new)
    marked = bridge.write(request, guard, keep_history)
    # Pipelines treat the start of a text apart, so a token goes first, and is then taken off.
    lead = end or _lead(dialect)
    text, runs, media = _encode(
        dialect, request, guard, lead + marked, request.messages[-len(new) :]
    )
    skipped = 1 if lead else 0
    shift = count_ids(prompt) + len(sampled) - skipped
    return new_prompt(
        [*runs_of(prompt), Run.of([*sampled, *join_ids(runs)[skipped:]])],
        like=prompt,
        text=prompt.text + said + end + text[len(lead) :],
        media=(*prompt.media, *(replace(item, offset=item.offset + shift) for item in media)),
        _request=request,
    )


def _encode(
    dialect: Dialect,
    request: Request,
    guard: Guard,
    marked: str,
    messages: list[Message],
    limit: int | None = None,
) -> tuple[str, list[Run], tuple[Media, ...]]:
    if not (dialect.traits.images and (images := find_images(messages))):
        return *dialect.encode(marked, request, guard), ()
    slots = Slots(dialect.core, images, limit)
    text, runs = dialect.encode(slots.expand(marked), request, guard)
    return text, runs, slots.locate(join_ids(runs))


def _lead(dialect: Dialect) -> str:
    plain = (t.content for t in dialect.core.added.values() if t.special and not t.rstrip)
    return next(plain, "")


def _stand_in(dialect: Dialect, prompt: Prompt) -> Request:
    """For a prompt that was made from ids, whose conversation is not known."""
    return Request(
        messages=normalise([{"role": "user", "content": "?"}], dialect.traits),
        tools=tools_for_template(prompt.tools, dialect.traits),
        variables={},
        add_generation_prompt=True,
        continue_final_message=False,
        chat_template=None,
        trusted=False,
        salt=None,
    )
