"""A format, compiled for one tokenizer: which markers count in each mode of the parser.

| Mode       | Text is          | Markers                                          |
|------------|------------------|--------------------------------------------------|
| opening    | (content)        | those that count only before any content         |
| content    | content          | the start of a call, or of reasoning (by id)     |
| thinking   | (reasoning)      | a repeated opener                                |
| reasoning  | reasoning        | its end, or the start of a call                  |
| body       | arguments        | none: a reader finds where the arguments end     |
| pairs      | (broken)         | the start of a value, or the end of the call     |
| value      | one argument     | its end, if another value or the end follows     |
| last_value | one argument     | its end, when the reply has ended                |
| broken     | raw arguments    | the end of the call, or the start of another     |
| between    | (content)        | the end of a call or a list, or another call     |
| after      | (content)        | the end of reasoning that the calls had closed   |

Those of "after" also count "between". In a mode with brackets, a marker must come next.
Anything else leads to the mode in brackets.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Literal
from weakref import WeakKeyDictionary

from tokenlane.errors import InvalidInput
from tokenlane.formats import ReplyFormat, detect
from tokenlane.formats.patterns import AT_START, split, words
from tokenlane.reply.scanner import Rule, Scanner
from tokenlane.reply.stand_ins import StandIns
from tokenlane.tokenizer.core import Core

Mode = Literal[
    "opening",
    "content",
    "thinking",
    "reasoning",
    "body",
    "pairs",
    "value",
    "last_value",
    "broken",
    "between",
    "after",
]
FALLS_TO: dict[Mode, Mode] = {
    "opening": "content",
    "thinking": "reasoning",
    "pairs": "broken",
    "between": "content",
    "after": "content",
}
# These bodies open with a bracket. It counts as part of the head, so that prose is no call.
_BRACKETS = {"call": " {", "keywords": "(", "object": " {"}
_PLAIN = ReplyFormat("plain")
MAX_MACHINES = 64


class Machine:
    """Never changes, so all the streams of a tokenizer and a format share one."""

    def __init__(
        self, stand_ins: StandIns, reply_format: ReplyFormat, parse_tools: bool, json_list: bool
    ) -> None:
        self.format = reply_format
        self.stand_ins = stand_ins
        self.parse_tools = parse_tools
        self.quote = stand_ins.as_sampled(reply_format.quote)
        rules = _rules(reply_format, stand_ins, parse_tools)
        # The machine that takes over if the reply opens with a JSON list of calls.
        self.json_list: Machine | None = None
        if json_list:
            self.json_list = Machine(stand_ins, _as_json_list(reply_format), True, False)
            rules["opening"].append(Rule("json_list", " [ {", "call"))
        self.scanners = {
            mode: Scanner(own_rules, stand_ins, anchored=mode in FALLS_TO)
            for mode, own_rules in rules.items()
        }


class Machines:
    """One tokenizer's machines. It holds no reference to the tokenizer, so it dies with it."""

    def __init__(self, core: Core) -> None:
        tokens, templates = core.pipeline.added_tokens, core.info.chat_templates
        default, config = templates.get("default", ""), core.info.tokenizer_config
        self._own = {
            False: detect(default, config),
            True: detect(templates.get("tool_use", default), config),
        }

        @lru_cache(MAX_MACHINES)
        def build(reply_format: ReplyFormat, parse_tools: bool, json_list: bool) -> Machine:
            stand_ins = StandIns(tokens, _markers(reply_format, parse_tools))
            return Machine(stand_ins, reply_format, parse_tools, json_list)

        self._build = build

    def get(
        self, reply_format: ReplyFormat | None, parse_tools: bool, json_list: bool = False
    ) -> Machine:
        """With no format, the model's own is used."""
        own, fault = self._own[parse_tools]
        form = reply_format or own
        json_list = json_list and parse_tools
        if json_list and not (form and form.calls):
            return self._build(_as_json_list(form or _PLAIN), True, False)
        if fault and (form is None or (parse_tools and not form.calls)):
            raise InvalidInput(fault, param="reply_format")
        return self._build(form or _PLAIN, parse_tools, json_list)


_MACHINES: WeakKeyDictionary[Core, Machines] = WeakKeyDictionary()


def machines_of(core: Core) -> Machines:
    return _MACHINES.get(core) or _MACHINES.setdefault(core, Machines(core))


def _as_json_list(form: ReplyFormat) -> ReplyFormat:
    """The same reasoning and ends, with calls as `[{"name": ..., "arguments": ...}]`."""
    return replace(
        form,
        call_lists="^[{calls}]",
        calls="{call}",
        separator=",",
        name_keys="name",
        argument_keys="arguments",
    )


def _markers(form: ReplyFormat, parse_tools: bool) -> list[str]:
    tools = (*form.calls, *form.call_lists, *form.pairs, form.quote) if parse_tools else ()
    return [word for pattern in (*form.reasoning, *form.ignore, *tools) for word in words(pattern)]


def _rules(form: ReplyFormat, stand_ins: StandIns, parse_tools: bool) -> dict[Mode, list[Rule]]:
    thoughts = [split(pattern) for pattern in form.reasoning]
    think = [Rule("think", head.removeprefix(AT_START)) for head, _, _ in thoughts]
    answer = [Rule("answer", tail) for _, _, tail in thoughts]
    # Amid content, an opener that is only spelled is more likely talk about the marker.
    think_by_id = [rule for rule in think if stand_ins.as_sampled(rule.pattern) != rule.pattern]
    drop_at_start, drop = _by_place(Rule("drop", marker) for marker in form.ignore)
    at_start, anywhere = _by_place(_call_starts(form) if parse_tools else ())
    rules: dict[Mode, list[Rule]] = {
        "opening": [*map(_spaced, think + answer), *drop_at_start, *at_start, *anywhere, *drop],
        "content": think_by_id + anywhere + drop,
        "thinking": think + answer,
        "reasoning": answer + anywhere,
    }
    return rules | _rules_in_calls(form, at_start, anywhere, answer) if parse_tools else rules


def _rules_in_calls(
    form: ReplyFormat, at_start: list[Rule], anywhere: list[Rule], answer: list[Rule]
) -> dict[Mode, list[Rule]]:
    # Each closing marker stands alone, because models leave some of them out.
    close = [Rule("close", word) for call in form.calls for word in words(split(call).tail)]
    for call_list in form.call_lists:
        tail = words(split(call_list).tail)
        close += [Rule("leave" if word == tail[-1] else "close", word) for word in tail]
    close.sort(key=lambda rule: -len(rule.pattern))
    separator = [Rule("close", word) for word in words(form.separator)]
    listed = list(_call_heads(form)) if form.call_lists else at_start
    pairs = [split(pattern) for pattern in form.pairs]
    pair = [Rule("pair", head, body) for head, body, _ in pairs]
    followers = [
        word for rule in pair + close + listed + anywhere for word in words(rule.pattern)[:1]
    ]
    unmistakable = [rule for rule in close if len(rule.pattern) > 1]
    return {
        "pairs": pair + close,
        "value": [
            Rule("end_value", tail, before=f" {follower}")
            for _, _, tail in pairs
            for follower in followers
        ],
        "last_value": [Rule("end_value", tail) for _, _, tail in pairs],
        "broken": anywhere + unmistakable + [Rule("leave", marker) for marker in form.ignore],
        "between": listed + anywhere + close + separator + answer,
        "after": answer,
    }


def _call_heads(form: ReplyFormat) -> Iterator[Rule]:
    for head, body, _ in map(split, form.calls):
        yield Rule("call", head.rstrip(" \n") + _BRACKETS.get(body, ""), body)


def _call_starts(form: ReplyFormat) -> Iterator[Rule]:
    """What begins the first call: a list's opener counts only together with a call."""
    for opener in [split(pattern).head + " " for pattern in form.call_lists] or [""]:
        for rule in _call_heads(form):
            yield rule._replace(pattern=opener + rule.pattern)


def _by_place(rules: Iterable[Rule]) -> tuple[list[Rule], list[Rule]]:
    """The rules that count only before any content, and those that count anywhere."""
    listed = list(rules)
    anywhere = [rule for rule in listed if not rule.pattern.startswith(AT_START)]
    return [_spaced(rule) for rule in listed if rule not in anywhere], anywhere


def _spaced(rule: Rule) -> Rule:
    return rule._replace(pattern=" " + rule.pattern.removeprefix(AT_START))
