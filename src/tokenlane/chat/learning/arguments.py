"""Which of the known ways to write a call's arguments a template uses, and with which markers."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tokenlane.chat.learning.markup import loosened, shared_end, shared_start
from tokenlane.chat.learning.samples import (
    AWKWARD,
    KEY,
    NAME,
    ONE_CALL,
    OTHER_KEY,
    OTHER_VALUE,
    TYPED,
    VALUE,
    Call,
    Samples,
    calling,
)
from tokenlane.reply.arguments.json_text import IDLE_KEYS, NESTING_KEY
from tokenlane.reply.formats.format import ReplyFormat

# It stands where a call's arguments were.
BODY = "\0"
_KEYS = ReplyFormat("").argument_keys
_decode = json.JSONDecoder().raw_decode


class Body(NamedTuple):
    # The slot of a call's pattern, and the further fields of the format that it needs.
    slot: str
    fields: dict[str, Any]
    # Gives a text with `BODY` in place of one call's arguments, which are a key and a string.
    replaced: Callable[[str, Call], str]


def find_body(samples: Samples) -> Body | None:
    text = samples.written(ONE_CALL)
    if NAME not in text or VALUE not in text:
        return None
    # A template that writes broken JSON around them shows nothing of what its model writes.
    if text.count('{"') > len(_objects(text)):
        return None
    return _as_json(text) or _in_brackets(text) or _as_pairs(samples, text)


def _as_json(text: str) -> Body | None:
    """An object that has the name and the arguments, or else one that is the arguments."""
    [call] = ONE_CALL.calls

    def keys_in(value: dict[str, Any], call: Call) -> dict[str, Any] | None:
        if isinstance(value.get(NESTING_KEY), dict) and value.keys() <= {NESTING_KEY, *IDLE_KEYS}:
            value = value[NESTING_KEY]
        names = [key for key in value if value[key] == call.name]
        arguments = [key for key in value if _parsed(value[key]) == call.arguments]
        if not (names and arguments and value.keys() <= {names[0], arguments[0], *IDLE_KEYS}):
            return None
        return {"name_keys": names[0], "argument_keys": list(dict.fromkeys([arguments[0], *_KEYS]))}

    def replacer(fits: Callable[[Any, Call], object]) -> Callable[[str, Call], str]:
        def replaced(text: str, call: Call) -> str:
            for start, end, value in _objects(text):
                if fits(value, call):
                    return text[:start] + BODY + text[end:]
            return text

        return replaced

    values = [value for _, _, value in _objects(text)]
    # A name that also stands outside the object is read there, since it comes first.
    if text.count(NAME) == 1 and values and (fields := keys_in(values[0], call)):
        return Body("call", fields, replacer(keys_in))
    if call.arguments in values:
        return Body("arguments", {}, replacer(lambda value, call: value == call.arguments))
    return None


def _objects(text: str) -> list[tuple[int, int, dict[str, Any]]]:
    found = []
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = _decode(text, brace.start())
            found.append((brace.start(), end, value))
    return found


def _parsed(value: object) -> object:
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return None


def _in_brackets(text: str) -> Body | None:
    """Python's keywords, or an object with quotes that are not JSON's."""
    if found := re.search(rf"\(\s*{KEY}\s*=\s*(['\"]?){VALUE}\1\s*\)", text):
        return Body("keywords", {}, _like(found[0]))
    if found := re.search(rf"\{{\s*['\"]?{KEY}['\"]?\s*:\s*(\S*){VALUE}\1\s*\}}", text):
        quote = "" if found[1] in ("'", '"') else found[1]
        return Body("object", {"quote": quote}, _like(found[0]))
    return None


def _as_pairs(samples: Samples, text: str) -> Body | None:
    """What stands between two values is the end of one pair and the start of the next."""
    two = samples.written(calling({KEY: VALUE, OTHER_KEY: OTHER_VALUE}))
    between = two.partition(VALUE)[2].partition(OTHER_KEY)[0]
    before_key, key, rest = text.partition(KEY)
    after_key, _, after_value = rest.partition(VALUE)
    tail = shared_start(after_value, between)
    before = between.removeprefix(shared_start(between, tail)).lstrip()
    if not (key and tail and before and before_key.endswith(before)) or KEY in after_value:
        return None
    pair = before + KEY + after_key + VALUE + tail
    outside = text.split(pair)

    def written_for(key: str, value: object) -> str:
        whole = samples.written(calling({key: value}))
        return whole.removeprefix(outside[0]).removesuffix(outside[-1]).replace(key, "{key}", 1)

    head = pair.partition(VALUE)[0].replace(KEY, "{key}")
    is_quoted = head.endswith('"') and tail.startswith('"')
    if is_quoted:
        head, tail = head[:-1], tail[1:]
    # Some heads name the value's type. Each ends as that of a string does.
    end = re.escape(shared_end(head, head[-1]) or head[-1])
    count = len(re.findall(end, head))
    typed = [re.match(f"(?s:.*?{end}){{{count}}}", written_for(*each)) for each in TYPED.items()]
    others = list(dict.fromkeys(found[0] for found in typed if found and found[0] != head))
    slot = "json" if is_quoted else "string" if others else "value"
    patterns = [_pair(head, slot, tail), *(_pair(other, "json", tail) for other in others)]
    # A string that could be taken for markup may be wrapped, as in CDATA.
    wrapped_head, found, wrapped_tail = written_for(KEY, AWKWARD).partition(AWKWARD)
    if found and not is_quoted and wrapped_head != head:
        patterns.insert(0, _pair(wrapped_head, "string", wrapped_tail))
    return Body("pairs", {"pairs": patterns}, _like(pair))


def _pair(head: str, slot: str, tail: str) -> str:
    """Only the newlines that touch the value are kept as they are."""
    after_head = head[len(head.rstrip()) :]
    return f"{loosened(head.rstrip(), is_spaced=False)}{after_head}{{{slot}}}{tail}"


def _like(sample: str) -> Callable[[str, Call], str]:
    return lambda text, call: text.replace(sample.replace(VALUE, call.arguments[KEY]), BODY, 1)
