"""transformers' `BatchEncoding` from our ids: truncation, special tokens, padding and masks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from transformers import BatchEncoding, TokenizersBackend

from tokenlane.errors import InvalidInput
from tokenlane.integrations.transformers._encoder import Frame
from tokenlane.integrations.transformers._snapshot import Snapshot
from tokenlane.once import Once
from tokenlane.tokenizer.checks import check_text

# The option by which a protected chat brings its own way to encode a text.
ENCODE_WITH = "tokenlane_encode_with"
# The options that we implement. A call that turns on any other is left to transformers.
_OURS = frozenset(
    {"add_special_tokens", "split_special_tokens", "truncation_strategy", "max_length", "verbose"}
    | {"padding_strategy", "padding_side", "pad_to_multiple_of", "return_tensors", ENCODE_WITH}
    | {"return_token_type_ids", "return_attention_mask", "return_special_tokens_mask"}
    | {"return_length"}
)
_Options = dict[str, Any]


class _Encodings(Sequence[Any]):
    """What `word_ids` and `char_to_token` read. Few callers use those, so it is built on demand."""

    def __init__(self, count: int, encode: Callable[[], list[Any]]) -> None:
        self._count = count
        self._encodings = Once(encode)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._encodings()[index]

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self._encodings(),)


def encode_quickly(
    host: TokenizersBackend, snapshot: Snapshot, text: object, options: _Options
) -> BatchEncoding | None:
    """None for a call that transformers must answer, or refuse in its own words."""
    texts: list[Any] = list(text) if isinstance(text, list | tuple) else [text]
    own_way = options.get(ENCODE_WITH)
    chars = sum(len(item) for item in texts if isinstance(item, str))
    encoder = None if own_way else snapshot.encoder.if_worthwhile(chars)
    if not (own_way or encoder):
        return None
    frame = snapshot.frames()[options.get("add_special_tokens", True) is True]
    if frame is None or not _is_ours(host, texts, frame, options):
        if own_way:
            raise InvalidInput(
                "protect_control_tokens works with padding, truncation and tensors, but not with "
                "offsets or overflow. Leave those options out.",
                param="protect_control_tokens",
            )
        return None

    room = _room(frame, options)
    side = host.truncation_side
    encodings = None
    if own_way:
        rows = list(map(own_way, texts))
    else:
        assert encoder
        split = _option(options, "split_special_tokens", host.split_special_tokens)
        rows = encoder.encode(texts, "non-special" if split else "all", room, side)
        untensored = options | {"return_tensors": None, "verbose": False}
        encodings = _Encodings(
            len(texts), lambda: snapshot.run(host, "_encode_plus", texts, **untensored).encodings
        )
    if room is not None:
        rows = [row[:room] if side == "right" else row[-room:] for row in rows]

    data = _columns(host, rows, frame, options)
    for ids in data["input_ids"]:
        host._eventual_warn_about_too_long_sequence(
            ids, options.get("max_length"), options.get("verbose", True)
        )
    tensors = options.get("return_tensors")
    if isinstance(text, str) and tensors is None:
        data = {name: column if name == "length" else column[0] for name, column in data.items()}
    return BatchEncoding(data, encodings, tensor_type=tensors, n_sequences=1)


def _is_ours(host: TokenizersBackend, texts: list[Any], frame: Frame, options: _Options) -> bool:
    """Whether we can give exactly what transformers would for this call."""
    try:
        for text in texts:
            check_text(text, "text")
    except InvalidInput:
        return False
    counts = (options.get("max_length"), options.get("pad_to_multiple_of"))
    flags = (
        options.get("add_special_tokens", True),
        _option(options, "split_special_tokens", False),
    )
    sides = (host.truncation_side, _option(options, "padding_side", host.padding_side))
    return (
        bool(texts)
        and not any(value for name, value in options.items() if name not in _OURS)
        and all(count is None or (type(count) is int and count > 0) for count in counts)
        and all(type(flag) is bool for flag in flags)
        and all(side in ("left", "right") for side in sides)
        and options.get("truncation_strategy") != "only_second"
        and ((room := _room(frame, options)) is None or room > 0)
    )


def _room(frame: Frame, options: _Options) -> int | None:
    """How many ids of a text fit beside the special tokens."""
    if options.get("truncation_strategy", "do_not_truncate") == "do_not_truncate":
        return None
    return int(options["max_length"]) - len(frame.before) - len(frame.after)


def _columns(
    host: TokenizersBackend, rows: list[list[int]], frame: Frame, options: _Options
) -> dict[str, Any]:
    before = len(frame.before)
    after = len(frame.after)
    width = _padded_width(before + max(map(len, rows)) + after, options)
    pads_left = _option(options, "padding_side", host.padding_side) == "left"

    def column(fill: int, build: Callable[[list[int]], list[int]]) -> list[list[int]]:
        built = list(map(build, rows))
        for row in built if width else ():
            at = 0 if pads_left else len(row)
            row[at:at] = [fill] * (width - len(row))
        return built

    def wanted(name: str) -> Any:
        return _option(options, f"return_{name}", name in host.model_input_names)

    pad_id = host.pad_token_id if width else 0
    data: dict[str, Any] = {"input_ids": column(pad_id, lambda r: frame.before + r + frame.after)}
    if wanted("token_type_ids"):
        data["token_type_ids"] = column(
            host.pad_token_type_id,
            lambda row: frame.types_before + [frame.text_type] * len(row) + frame.types_after,
        )
    if wanted("attention_mask"):
        data["attention_mask"] = column(0, lambda row: [1] * (before + len(row) + after))
    if options.get("return_special_tokens_mask"):
        data["special_tokens_mask"] = column(1, lambda r: [1] * before + [0] * len(r) + [1] * after)
    if options.get("return_length"):
        data["length"] = list(map(len, data["input_ids"]))
    return data


def _padded_width(longest: int, options: _Options) -> int:
    """0 for no padding."""
    strategy = options.get("padding_strategy", "do_not_pad")
    if strategy == "do_not_pad":
        return 0
    width: int = longest if strategy == "longest" else options["max_length"]
    multiple = int(options.get("pad_to_multiple_of") or 1)
    return math.ceil(width / multiple) * multiple


def _option(options: _Options, name: str, default: Any) -> Any:
    value = options.get(name)
    return default if value is None else value
