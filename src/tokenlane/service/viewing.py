"""A prompt token by token, for people to look at."""

from msgspec import Struct

from tokenlane.chat.renderer import Renderer, control_ids
from tokenlane.reply.text import TextDecoder
from tokenlane.tokenizer.tokenizer import core_of


class TokenView(Struct):
    id: int
    # The characters that this token completes. Empty if it ends inside its only one.
    text: str
    # In hex, with spaces between.
    bytes: str
    # Whether it is a control token, which only a template may write.
    control: bool


def view_tokens(renderer: Renderer, ids: list[int]) -> list[TokenView]:
    core = core_of(renderer.tokenizer)
    decoder, table = TextDecoder(core, (), False), core.vocabulary().bytes
    control = control_ids(renderer)
    return [TokenView(i, decoder.push(i), table[i].hex(" "), i in control) for i in ids]
