"""A prompt with images, for an engine that puts each image's ids in by itself."""

import base64

from tokenlane.chat.media.layouts import layout_of
from tokenlane.errors import EngineError
from tokenlane.prompt import Media, Prompt
from tokenlane.tokenizer.core import Core, encode_inside


def data_url(item: Media) -> str:
    """Engines find an image's format from its bytes, so the media type is only for show."""
    return f"data:image/png;base64,{base64.b64encode(item.bytes).decode()}"


def with_markers(prompt: Prompt, core: Core) -> list[int]:
    """The ids as the template wrote them, with one marker for each image."""
    layout, settings = layout_of(core.info)
    marker = encode_inside(core, layout.marker, "all") or []
    # Some layouts put line breaks around an image, outside its slot. The engine adds those too.
    sample = layout.expand(settings, 64, 64)
    before = sample[: len(sample) - len(sample.lstrip())]
    after = sample[len(sample.rstrip()) :]
    ids: list[int] = []
    end = 0
    for item in prompt.media:
        ids += _trimmed(prompt.ids[end : item.offset], after if end else "", before, core)
        ids += marker
        end = item.offset + item.length
    return ids + _trimmed(prompt.ids[end:], after, "", core)


def expanded_otherwise(engine: str) -> EngineError:
    return EngineError(
        f"{engine} gave the images other tokens than the model's files say. Start it with the "
        "model's own processor settings."
    )


def _trimmed(ids: list[int], start: str, end: str, core: Core) -> list[int]:
    """The ids without that whitespace at their start and their end."""
    decode = core.vocabulary().decode
    if start and ids:
        count = _whitespace_ids(ids, core)
        text = decode(ids[:count], False).removeprefix(start)
        ids = [*(encode_inside(core, text, "none") or ()), *ids[count:]]
    if end and ids:
        count = len(ids) - _whitespace_ids(ids[::-1], core)
        text = decode(ids[count:], False).removesuffix(end)
        ids = [*ids[:count], *(encode_inside(core, text, "none") or ())]
    return ids


def _whitespace_ids(ids: list[int], core: Core) -> int:
    """How many of the first ids are only line breaks."""
    table = core.vocabulary().bytes
    for count, token_id in enumerate(ids):
        if table[token_id].strip(b"\n"):
            return count
    return len(ids)
