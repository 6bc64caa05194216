"""Cutting a prompt to a number of ids, with no regard for its turns."""

from dataclasses import replace

from tokenlane.errors import InvalidInput
from tokenlane.id_runs import Run
from tokenlane.prompt import Prompt, count_ids, new_prompt
from tokenlane.tokenizer.tokenizer import Side, Tokenizer


def truncate(tokenizer: Tokenizer, prompt: Prompt, count: int, side: Side) -> Prompt:
    """`side` is where ids are taken away."""
    excess = count_ids(prompt) - count
    if excess <= 0:
        return prompt
    start = excess if side == "left" else 0
    moved = (replace(item, offset=item.offset - start) for item in prompt.media)
    media = tuple(item for item in moved if -item.length < item.offset < count)
    if any(item.offset < 0 or item.offset + item.length > count for item in media):
        raise InvalidInput(
            f"Keeping {count} tokens would cut into an image. Keep more, or leave the image out.",
            param="truncate_prompt_tokens",
        )
    ids = prompt.ids[start : start + count]
    text = tokenizer.decode(ids)
    return new_prompt([Run.of(ids)], like=prompt, _texts=[text], media=media, _conversation=None)
