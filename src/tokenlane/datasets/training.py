"""A record to the ids that a trainer takes, and their labels."""

from typing import Any, NamedTuple

from tokenlane.chat.assemble import Overflow
from tokenlane.chat.masks.example import Example
from tokenlane.chat.messages.conversation import ChatInput
from tokenlane.chat.renderer import Renderer, split_of
from tokenlane.datasets.records import (
    Record,
    TextOrChat,
    as_text_or_chat,
    is_repeated_in,
)
from tokenlane.datasets.requests import options_of, tidied, whole_chat_of
from tokenlane.datasets.turns import is_reply, role_of
from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.core import encode_inside
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

# PyTorch's losses skip an id that has this label.
IGNORED = -100


class Labelling(NamedTuple):
    """How records are labelled."""

    last_turn_only: bool = False
    # Whether a chat is one sequence, as `example` gives it.
    one_row: bool = False
    max_length: int | None = None
    overflow: Overflow = "error"


class Labelled(NamedTuple):
    ids: list[int]
    labels: list[int]
    # The indices of the messages that were left out to make it fit.
    dropped: tuple[int, ...] = ()


class Sequences(NamedTuple):
    """A record's examples, or for a preference the chosen one and the rejected one."""

    each: list[Labelled]
    is_pair: bool = False
    # Why a chat has been split.
    causes: frozenset[str] = frozenset()


def label(
    renderer: Renderer, record: Record, add_special_tokens: bool, labelling: Labelling
) -> Sequences:
    prompt = record.content
    answers = list(map(as_text_or_chat, record.answers))
    if prompt is not None and not answers:
        answers = [prompt]
        prompt = None
    texts = [answer for answer in answers if isinstance(answer, str)]
    if len(texts) == len(answers) and not isinstance(prompt, list):
        tokenizer = renderer.tokenizer
        each = [_label_text(tokenizer, prompt or "", text, add_special_tokens) for text in texts]
        longest = max(len(sequence.ids) for sequence in each)
        if labelling.max_length and longest > labelling.max_length:
            raise InvalidInput(f"It has {longest} tokens, and the limit is {labelling.max_length}.")
        return Sequences(each, is_pair=len(each) == 2)
    chats = [tidied(renderer, _whole_chat(prompt, answer), record.fields) for answer in answers]
    if len(chats) == 1:
        return _label_chat(renderer, chats[0], record.fields, labelling)
    return _label_pair(renderer, chats, record.fields, labelling)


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
        prefix = list(core.pipeline.prefix_ids)
        if not given and trained[: len(prefix)] == prefix:
            trained = trained[len(prefix) :]
        if given[: len(prefix)] != prefix:
            given = prefix + given
        ends = {*core.end_ids, *core.pipeline.suffix_ids[-1:]}
        if not text.rstrip().endswith(tuple(map(core.spelling, ends))):
            trained += core.pipeline.suffix_ids
            # Without the EOS, training would never teach the model to stop.
            eos = tokenizer.eos_token_id
            if eos is not None and trained[-1:] != [eos]:
                trained.append(eos)
    return Labelled(given + trained, [IGNORED] * len(given) + trained)


def _label_chat(
    renderer: Renderer, chat: list[Any], fields: dict[str, Any], labelling: Labelling
) -> Sequences:
    options = options_of(fields)
    limit, overflow = options.pop("max_prompt_tokens"), options.pop("overflow")
    if labelling.max_length:
        limit = min(limit, labelling.max_length) if type(limit) is int else labelling.max_length
        overflow = fields.get("overflow") or labelling.overflow
    messages = whole_chat_of(chat, fields)
    last_turn_only = labelling.last_turn_only
    if labelling.one_row:
        options |= {"max_prompt_tokens": limit, "overflow": overflow}
        example = renderer.example(messages, last_turn_only=last_turn_only, **options)
        return Sequences([_labelled(example)])
    whole = ChatInput(messages=messages, add_generation_prompt=False, **options)
    examples, causes = split_of(renderer, whole, last_turn_only, limit, overflow)
    return Sequences(list(map(_labelled, examples)), causes=frozenset(causes))


def _label_pair(
    renderer: Renderer, chats: list[list[Any]], fields: dict[str, Any], labelling: Labelling
) -> Sequences:
    """Both sides have the same prompt, so they lose the same turns to a limit."""
    shared = _shared_messages(*chats)
    chats = [whole_chat_of(_untrained(chat[:shared]) + chat[shared:], fields) for chat in chats]

    def both(dropped: tuple[int, ...]) -> list[Labelled]:
        each = []
        for chat in chats:
            kept = [message for index, message in enumerate(chat) if index not in dropped]
            side = _label_chat(renderer, kept, fields | {"system": None}, labelling)
            if side.causes:
                raise InvalidInput(
                    f"One of its answers is not one sequence: {min(side.causes)}. Move the "
                    "earlier turns into the prompt."
                )
            each += side.each
        return each

    chosen, rejected = sides = both(())
    if chosen.dropped != rejected.dropped:
        sides = both(max(chosen.dropped, rejected.dropped, key=len))
    return Sequences(sides, is_pair=True)


def _labelled(example: Example) -> Labelled:
    pairs = zip(example.ids, example.mask, strict=True)
    labels = [token_id if is_trained else IGNORED for token_id, is_trained in pairs]
    return Labelled(list(example.ids), labels, example.dropped)


def _whole_chat(prompt: TextOrChat | None, answer: TextOrChat) -> list[Any]:
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    if not prompt:
        return answer
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    # Many data sets repeat the prompt at the start of each answer.
    if answer and role_of(answer[0]) in ("system", "user") and is_repeated_in(prompt, answer[:-1]):
        count = len(prompt) if answer[: len(prompt)] == prompt else 0
        return _untrained(answer[:count]) + answer[count:]
    if answer and role_of(answer[0]) == "system" and len(answer) > 1:
        return [answer[0], *_untrained(prompt), *answer[1:]]
    return _untrained(prompt) + answer


def _shared_messages(chosen: list[Any], rejected: list[Any]) -> int:
    """How many messages come before the two part. A last message is always an answer."""
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), max(most, 0))


def _untrained(messages: list[Any]) -> list[Any]:
    return [m | {"weight": 0} if is_reply(m) else m for m in messages]


def dpo_columns(tokenizer: Tokenizer, pair: list[Labelled]) -> dict[str, Any]:
    """TRL's `DPOTrainer` encodes the three texts itself, so they must give the three lists."""
    (prompt, chosen), (other_prompt, rejected) = map(_prompt_and_answer, pair)
    if prompt != other_prompt:
        raise InvalidInput("Its two answers have different prompts. Give them the same one.")
    core = core_of(tokenizer)
    prefix = list(core.pipeline.prefix_ids)

    def text_of(ids: list[int]) -> str:
        """The trainer adds the BOS."""
        inside = ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids
        text = tokenizer.decode(inside, skip_special_tokens=False)
        if tokenizer.encode(text) != ids:
            raise InvalidInput(
                "Its text does not encode to its ids, as where it spells a control token or "
                "where a token could join the prompt and the answer, and TRL would encode it "
                "again. Move a space that ends the prompt into the answers, or leave it out."
            )
        return text

    question = text_of(prompt)
    return {
        "prompt": question,
        "chosen": text_of(prompt + chosen).removeprefix(question),
        "rejected": text_of(prompt + rejected).removeprefix(question),
        "prompt_ids": prompt,
        "chosen_ids": chosen,
        "rejected_ids": rejected,
    }


def _prompt_and_answer(side: Labelled) -> tuple[list[int], list[int]]:
    answer = [token_id for token_id in side.labels if token_id != IGNORED]
    start = side.labels.index(answer[0]) if answer else 0
    if side.labels[start : start + len(answer)] != answer:
        raise InvalidInput(
            "One of its answers has several turns, and TRL would train on what lies between them. "
            "Move the earlier turns into the prompt."
        )
    return side.ids[:start], answer
