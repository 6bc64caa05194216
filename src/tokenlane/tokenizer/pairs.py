"""Two texts as one input, as cross-encoders and rerankers take them."""

from typing import NamedTuple

from tokenlane.model.pipeline import Component, Pipeline, steps


class Pair(NamedTuple):
    ids: list[int]
    # Which text each id belongs to, as the model numbers them. RoBERTa and its kin use only 0.
    type_ids: list[int]
    # How many ids of the first text, and of the second, are left after truncation.
    kept: tuple[int, int]


class _Part(NamedTuple):
    """A special token's id, or "A" for the first text and "B" for the second."""

    content: int | str
    type_id: int


class PairTemplate:
    """Where a model wants its special tokens around two texts."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._parts = _stated_parts(pipeline) or _usual_parts(pipeline)
        self.special_count = len(self._parts) - 2

    def join(self, first: list[int], second: list[int], add_special_tokens: bool) -> Pair:
        texts = {"A": first, "B": second}
        pair = Pair([], [], (len(first), len(second)))
        for content, type_id in self._parts:
            if isinstance(content, str):
                ids = texts[content]
            elif add_special_tokens:
                ids = [content]
            else:
                continue
            pair.ids.extend(ids)
            pair.type_ids.extend([type_id] * len(ids))
        return pair


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many ids two texts keep. The longer loses ids first, and it gets an odd last place."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    if first > second:
        return room - shorter, shorter
    return shorter, room - shorter


def _stated_parts(pipeline: Pipeline) -> list[_Part] | None:
    """What the post-processor says, unless the model's config has changed its BOS or EOS."""
    around_one = [*pipeline.prefix_ids, "A", *pipeline.suffix_ids]
    for step in steps(pipeline.post_processor):
        if step["type"] == "RobertaProcessing" and len(around_one) == 3:
            return _roberta_parts(pipeline)
        if step["type"] == "BertProcessing":
            return _bert_parts(pipeline)
        if step["type"] == "TemplateProcessing":
            single = [part.content for part in _template_parts(step, "single")]
            pair = _template_parts(step, "pair")
            if single == around_one and {"A", "B"} <= {part.content for part in pair}:
                return pair
    return None


def _template_parts(template: Component, key: str) -> list[_Part]:
    parts = []
    for item in template.get(key) or ():
        if text := item.get("Sequence"):
            parts.append(_Part(text["id"], text["type_id"]))
        else:
            token = item["SpecialToken"]
            ids = template["special_tokens"][token["id"]]["ids"]
            parts += [_Part(token_id, token["type_id"]) for token_id in ids]
    return parts


def _usual_parts(pipeline: Pipeline) -> list[_Part]:
    """For files that do not say, such as GGUF: what models with this kind of vocabulary do."""
    kind = pipeline.settings().type
    if kind == "WordPiece":
        return _bert_parts(pipeline)
    if kind == "Unigram" and pipeline.prefix_ids and pipeline.suffix_ids:
        return _roberta_parts(pipeline)
    before = pipeline.prefix_ids
    after = pipeline.suffix_ids
    return _typed(0, *before, "A", *after) + _typed(1, *before, "B", *after)


def _bert_parts(pipeline: Pipeline) -> list[_Part]:
    separator = pipeline.suffix_ids
    return _typed(0, *pipeline.prefix_ids, "A", *separator) + _typed(1, "B", *separator)


def _roberta_parts(pipeline: Pipeline) -> list[_Part]:
    separator = pipeline.suffix_ids
    return _typed(0, *pipeline.prefix_ids, "A", *separator, *separator, "B", *separator)


def _typed(type_id: int, *contents: int | str) -> list[_Part]:
    return [_Part(content, type_id) for content in contents]
