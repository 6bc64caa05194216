"""llama.cpp's body for `/tokenize`."""

from msgspec import Raw, Struct

from tokenlane.api.fields import RawList
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call
from tokenlane.chat.renderer import Renderer
from tokenlane.generation.prompts import PromptLimits
from tokenlane.generation.request import Texts
from tokenlane.pool.pool import run
from tokenlane.prompt import count_ids, ids_json
from tokenlane.tokenizer.tokenizer import core_of


class TokenPiece(Struct):
    id: int
    # The token's bytes, if they are not UTF-8.
    piece: str | list[int]


class LlamaCppTokens(Struct):
    """`tokens` holds ids or, with `with_pieces`, objects with an `id` and a `piece`."""

    tokens: RawList


async def tokenize(
    call: Call, content: str, *, add_special: bool, parse_special: bool, with_pieces: bool
) -> LlamaCppTokens:
    texts = Texts(
        size=call.body_bytes,
        prompts=[content],
        param="content",
        add_special_tokens=add_special,
        split_special_tokens=not parse_special,
    )
    [rendered] = await call.model.render(texts, PromptLimits())
    prompt = rendered.prompt
    call.count_prompt(count_ids(prompt))
    if not with_pieces:
        return LlamaCppTokens(Raw(ids_json(prompt)))
    size = 16 * count_ids(prompt)
    return LlamaCppTokens(Raw(await run(call.model.pool, _pieces_json, prompt.ids, chars=size)))


def _pieces_json(renderer: Renderer, ids: list[int]) -> bytes:
    table = core_of(renderer.tokenizer).vocabulary().bytes
    pieces = {token_id: _piece(token_id, table[token_id]) for token_id in set(ids)}
    return encode([pieces[token_id] for token_id in ids])


def _piece(token_id: int, data: bytes) -> TokenPiece:
    try:
        return TokenPiece(token_id, data.decode())
    except UnicodeDecodeError:
        return TokenPiece(token_id, list(data))
