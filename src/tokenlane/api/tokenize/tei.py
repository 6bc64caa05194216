"""Text Embeddings Inference's body for `/tokenize`, and its `/decode`."""

from itertools import accumulate

from msgspec import Raw, Struct

from tokenlane.api.errors import HttpError
from tokenlane.api.fields import IdsOrLists, id_lists
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call, Route
from tokenlane.chat.renderer import Renderer
from tokenlane.errors import InvalidInput
from tokenlane.generation.prompts import check_runs
from tokenlane.generation.request import check_prompt_count
from tokenlane.pool.pool import run
from tokenlane.tokenizer.checks import check_texts
from tokenlane.tokenizer.tokenizer import core_of

# An object for each token is about this many times the work of its id.
_WORK_FACTOR = 8


class TeiToken(Struct):
    """`start` and `stop` count bytes. A special token is one that the model adds, such as BOS."""

    id: int
    text: str
    special: bool
    start: int | None = None
    stop: int | None = None


class DecodeRequest(Struct):
    ids: IdsOrLists
    skip_special_tokens: bool = True


async def tokenize(
    call: Call, inputs: str | list[str], *, add_special_tokens: bool, prompt_name: str | None
) -> Raw:
    """The JSON of a list of `TeiToken` for each text."""
    if prompt_name is not None:
        raise InvalidInput(
            "Named prompts are not known here. Put the prompt's text before each input.",
            param="prompt_name",
        )
    texts = [inputs] if isinstance(inputs, str) else inputs
    check_prompt_count(len(texts), "inputs")
    size = _WORK_FACTOR * call.body_bytes
    return Raw(await run(call.model.pool, _tokens_json, texts, add_special_tokens, chars=size))


async def decode(call: Call, body: DecodeRequest) -> list[str]:
    """The text of each list of ids. Special tokens are left out unless asked otherwise."""
    return await call.model.detokenize_each(
        id_lists(body.ids, "ids"), body.skip_special_tokens, "ids"
    )


def _tokens_json(renderer: Renderer, texts: list[str], add_special_tokens: bool) -> bytes:
    core = core_of(renderer.tokenizer)

    def added(ids: tuple[int, ...]) -> list[TeiToken]:
        return [TeiToken(i, core.spelling(i), True) for i in ids if add_special_tokens]

    before = added(core.pipeline.prefix_ids)
    after = added(core.pipeline.suffix_ids)
    rows = []
    for text in check_texts(texts, "inputs"):
        check_runs(text, "inputs")
        byte_at = [0, *accumulate(len(char.encode()) for char in text)]
        ids, spans = core.encode_with_offsets(text, "all")
        tokens = [
            TeiToken(token_id, text[start:stop], False, byte_at[start], byte_at[stop])
            for token_id, (start, stop) in zip(ids, spans, strict=True)
        ]
        rows.append([*before, *tokens, *after])
    return encode(rows)


def _error_body(error: HttpError) -> object:
    return {"error": error.message, "error_type": "validation" if error.status < 500 else "backend"}


ROUTES = [Route("POST", "/decode", decode, DecodeRequest, list[str], error_body=_error_body)]
