"""A record to the ids that a trainer takes, and their labels."""

from typing import Any, NamedTuple

from tokenlane.chat.renderer import Renderer
from tokenlane.datasets.records import (
    Record,
    TextOrChat,
    as_text_or_chat,
    messages_of,
    options_of,
    role_of,
)
from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.core import encode_inside
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

# PyTorch's losses skip an id that has this label.
IGNORED = -100


class Labelled(NamedTuple):
    ids: list[int]
    labels: list[int]


def label(
    renderer: Renderer, record: Record, add_special_tokens: bool, last_turn_only: bool
) -> list[Labelled]:
    """One sequence, or for a preference the chosen one and the rejected one."""
    prompt = record.content
    answers = list(map(as_text_or_chat, record.answers))
    if prompt is not None and not answers:
        answers = [prompt]
        prompt = None
    texts = [answer for answer in answers if isinstance(answer, str)]
    if len(texts) == len(answers) and not isinstance(prompt, list):
        tokenizer = renderer.tokenizer
        return [_label_text(tokenizer, prompt or "", text, add_special_tokens) for text in texts]
    chats = [_whole_chat(prompt, answer) for answer in answers]
    if len(chats) == 2:
        shared = _shared_messages(*chats)
        chats = [_untrained(chat[:shared]) + chat[shared:] for chat in chats]
    requests = [record.fields | {"messages": chat} for chat in chats]
    return [_label_chat(renderer, request, last_turn_only) for request in requests]


def _label_text(tokenizer: Tokenizer, prompt: str, text: str, add_special_tokens: bool) -> Labelled:
    """The prompt keeps the ids that it is served as, even where a token could join the two."""
    if not text:
        raise InvalidInput("It has nothing to train on: its text is empty.")
    core = core_of(tokenizer)
    given = tokenizer.encode(prompt, add_special_tokens=False) if prompt else []
    trained = tokenizer.encode(prompt + text, add_special_tokens=False)
    if trained[: len(given)] == given:
        trained = trained[len(given) :]
    else:
        trained = encode_inside(core, text, "all") or core.encode(text)
    if add_special_tokens:
        given = [*core.pipeline.prefix_ids, *given]
        trained += core.pipeline.suffix_ids
        # Without the EOS, training would never teach the model to stop.
        eos = tokenizer.eos_token_id
        if eos is not None and trained[-1:] != [eos]:
            trained.append(eos)
    return Labelled(given + trained, [IGNORED] * len(given) + trained)


def _label_chat(renderer: Renderer, request: dict[str, Any], last_turn_only: bool) -> Labelled:
    options = options_of(request)
    example = renderer.example(messages_of(request), last_turn_only=last_turn_only, **options)
    pairs = zip(example.ids, example.mask, strict=True)
    return Labelled(list(example.ids), [token_id if on else IGNORED for token_id, on in pairs])


def _whole_chat(prompt: TextOrChat | None, answer: TextOrChat) -> list[Any]:
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    # Many data sets repeat the prompt at the start of each answer.
    repeats_prompt = bool(answer) and role_of(answer[0]) in ("system", "user")
    if prompt is None or repeats_prompt:
        return answer
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return _untrained(prompt) + answer


def _shared_messages(chosen: list[Any], rejected: list[Any]) -> int:
    """How many messages come before the two part. A last message is always an answer."""
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), max(most, 0))


def _untrained(messages: list[Any]) -> list[Any]:
    return [m | {"weight": 0} if role_of(m) == "assistant" else m for m in messages]
