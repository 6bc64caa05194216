"""Which markers count in each mode of the parser, for one format.

| Mode       | Text is          | Markers                                              |
|------------|------------------|------------------------------------------------------|
| opening    | (content)        | those that count only before any content             |
| content    | content          | the start of a call, or of the first reasoning       |
| thinking   | (reasoning)      | a repeated opener                                    |
| reasoning  | reasoning        | its end, or the start of a call, which is a draft    |
| draft      | held back        | the end of reasoning                                 |
| body       | arguments        | none: a reader finds where the arguments end         |
| pairs      | (broken)         | the start of a value or a call, or the call's end    |
| new_value  | (value)          | a repeated opener                                    |
| value      | one argument     | its end, or what shows that its closer is missing    |
| closing    | (value)          | the rest of a call's end, met inside an open value   |
| last_value | one argument     | its end, when the reply has ended                    |
| broken     | raw arguments    | the end of the call, or the start of another         |
| between    | (content)        | the end of a call or a list, or another call         |
| after      | (content)        | a repeated end, or the end of reasoning              |

In a mode with brackets, a marker must come next. Anything else leads to the mode in brackets.
Well-formed markers are listed before their misspellings, and so they win.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from tokenlane.reply import misspellings
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, split, words
from tokenlane.reply.scanner import Rule, Sentinels

Mode = Literal[
    "opening",
    "content",
    "thinking",
    "reasoning",
    "draft",
    "body",
    "pairs",
    "new_value",
    "value",
    "closing",
    "last_value",
    "broken",
    "between",
    "after",
]
FALLS_TO: dict[Mode, Mode] = {
    "opening": "content",
    "thinking": "reasoning",
    "pairs": "broken",
    "new_value": "value",
    "closing": "value",
    "between": "content",
    "after": "content",
}
Rules = dict[Mode, list[Rule]]
# These bodies open with a bracket. It counts as part of the head, so that prose is no call.
_BRACKETS = {"call": " {", "keywords": "(", "object": " {"}


def rules_for(form: ReplyFormat, sentinels: Sentinels, parse_tools: bool) -> Rules:
    thoughts = [split(pattern) for pattern in form.reasoning]
    think = [Rule("think", thought.head.removeprefix(AT_START)) for thought in thoughts]
    answer = [Rule("answer", thought.tail) for thought in thoughts]
    drop_at_start, drop = _by_place(Rule("drop", marker) for marker in form.ignore)
    at_start, anywhere = _by_place(_call_starts(form) if parse_tools else ())
    _, in_reasoning = _by_place(_call_starts(form, in_reasoning=True) if parse_tools else ())
    openers, closers = _amid_content(form, sentinels, think, answer, anywhere + drop)
    rules: Rules = {
        "opening": [*map(_spaced, think + answer), *at_start, *drop_at_start, *anywhere, *drop],
        "content": openers + anywhere + drop + closers,
        "thinking": think + answer,
        "reasoning": answer + [_as_draft(form, rule) for rule in in_reasoning],
    }
    if not parse_tools:
        return rules
    later_calls = [*(_call_heads(form) if form.call_lists else at_start), *anywhere]
    rules["draft"] = answer
    return rules | _after_heads(form, later_calls, answer) | _in_values(form, later_calls)


def _headers(form: ReplyFormat) -> tuple[str, ...]:
    """What begins a message, in a format whose turn is several messages."""
    return tuple(start.strip() for start in form.turn_starts if start.strip() in form.ignore)


def _as_draft(form: ReplyFormat, call: Rule) -> Rule:
    """A call that begins a message of its own is not inside the reasoning."""
    return call if call.pattern.startswith(_headers(form)) else call._replace(action="draft")


def _amid_content(
    form: ReplyFormat,
    sentinels: Sentinels,
    think: list[Rule],
    answer: list[Rule],
    followers: list[Rule],
) -> tuple[list[Rule], list[Rule]]:
    """The rules for openers and closers of reasoning. Once it has ended, an answer may quote them.

    A marker that is only spelled is more likely talk about that marker even before.
    """

    def is_by_id(rule: Rule) -> bool:
        return sentinels.as_sampled(rule.pattern) != rule.pattern

    openers = list(filter(is_by_id, think))
    strays = [Rule("drop", rule.pattern.strip()) for rule in answer]
    strays = [rule if is_by_id(rule) else rule._replace(when="has_reasoned") for rule in strays]
    # Any message of a turn may be reasoning.
    if _headers(form):
        return openers, strays
    openers = [rule._replace(when="has_not_reasoned") for rule in openers]
    tags = [rule.pattern.strip() for rule in think]
    openers += [Rule("mention", tag, "opener") for tag in tags if not tag[0].isalnum()]
    closers = []
    for stray in strays:
        after_answer = (stray.pattern, *_first_words(followers))
        closers.append(Rule("mention", stray.pattern, when="mentions_opener"))
        closers.append(stray._replace(before=after_answer, or_end=True))
        if is_by_id(stray):
            closers.append(stray._replace(when="has_not_reasoned"))
            closers.append(Rule("mention", stray.pattern))
    return openers, closers


def well_formed(rules: Rules) -> Rules:
    """Without those that mend mistakes or look ahead, which take most of the time to compile."""
    return {
        mode: [rule._replace(before=()) for rule in listed if not _mends(rule)]
        for mode, listed in rules.items()
    }


def _mends(rule: Rule) -> bool:
    is_usual = rule.when in (None, "plausible_name", "has_not_reasoned")
    return rule.action in ("doubt", "maybe_close") or not is_usual


def _after_heads(form: ReplyFormat, later_calls: list[Rule], answer: list[Rule]) -> Rules:
    close = _closers(form)
    separator = [Rule("close", word) for word in words(form.separator)]
    unmistakable = [rule for rule in close if len(rule.pattern) > 1]
    # A bracket too many is no content, if the call ends right after it.
    ends = (*_first_words(close + separator + later_calls), *form.ignore, *"})")
    stray_brackets = [Rule("close", bracket, before=ends, or_end=True) for bracket in "})"]
    stray_closer = [Rule("drop", f"{split(pair).tail.strip()} ") for pair in form.pairs]
    _, anywhere = _by_place(_call_starts(form))
    return {
        "pairs": _pair_heads(form) + stray_closer + close + later_calls,
        "broken": anywhere + unmistakable + [Rule("leave", marker) for marker in form.ignore],
        "between": [*later_calls, *close, *separator, *answer, *stray_brackets],
        "after": answer + [rule._replace(action="leave") for rule in unmistakable],
    }


def _in_values(form: ReplyFormat, later_calls: list[Rule]) -> Rules:
    pairs = [split(pattern) for pattern in form.pairs]
    heads = _pair_heads(form)
    followers = _first_words(heads + _closers(form) + later_calls)
    tails = [split(pattern).tail for pattern in (*form.calls, *form.call_lists)]
    call_closers = [marker for tail in tails for marker in misspellings.markers(tail)]
    closed: list[Rule] = []
    unclosed: list[Rule] = []
    repeated = [rule._replace(action="drop", when="same_key") for rule in heads]
    for head, body, tail in pairs:
        closer = tail.strip()
        if closer != tail:  # The closer of a value that ends in a closer would stand apart.
            closed.append(Rule("end_value", tail + closer, before=followers))
        closed.append(Rule("end_value", tail, before=followers))
        closed.append(Rule("end_value", tail, when="whole_value"))
        closed += [
            Rule("pair", f"{tail} {rest}", body, when="new_key")
            for rest in misspellings.from_key_on(head)
        ]
        # One newline goes with the missing closer's own, because templates put one after it.
        lead = misspellings.leading_newlines(tail) + "\n"
        unclosed += [_led(lead, rule)._replace(when="new_key") for rule in heads]
        unclosed += [_led(lead, _for_declared_tools(rule)) for rule in later_calls]
        unclosed += [Rule("maybe_close", lead + marker) for marker in call_closers]
        unclosed += [Rule("doubt", tag) for tag in (closer, *misspellings.of_closing_tag(closer))]
        if (opener := misspellings.markers(head)[-1]).startswith("<") and "{key}" not in opener:
            repeated.append(Rule("drop", opener, when="not_text"))
    return {
        "new_value": repeated,
        "value": closed + unclosed,
        "closing": [
            *(Rule("maybe_close", f" {marker}") for marker in call_closers),
            *(_spaced(rule) for rule in later_calls if pairs),
        ],
        "last_value": [Rule("end_value", pair.tail) for pair in pairs],
    }


def _closers(form: ReplyFormat) -> list[Rule]:
    """Each closing marker stands alone, because models leave some of them out."""
    close = [Rule("close", word) for call in form.calls for word in words(split(call).tail)]
    for call_list in form.call_lists:
        tail = words(split(call_list).tail)
        close += [Rule("leave" if word == tail[-1] else "close", word) for word in tail]
    return sorted(close, key=lambda rule: -len(rule.pattern))


def _pair_heads(form: ReplyFormat) -> list[Rule]:
    pairs = [split(pattern) for pattern in form.pairs]
    right = [Rule("pair", pair.head, pair.body) for pair in pairs]
    wrong = [
        Rule("pair", misspelled, body)
        for head, body, _ in pairs
        for misspelled in misspellings.of_pair_head(head)
    ]
    return right + wrong


def _call_heads(form: ReplyFormat, in_reasoning: bool = False) -> list[Rule]:
    right: list[Rule] = []
    wrong: list[Rule] = []
    for head, body, _ in map(split, form.calls):
        rule = Rule("call", head.rstrip(" \n") + _BRACKETS.get(body, ""), body)
        if "{name}" in head:
            rule = rule._replace(when="plausible_name", not_named=_ignored_names(form, head))
        if _could_be_prose(head, body, in_reasoning):
            rule = rule._replace(before=_after_head(form, head, body), or_end=True)
        if body == "arguments":  # These begin as the head does, so they must be tried before it.
            right += [
                rule._replace(pattern=misspelled)
                for misspelled in misspellings.with_last_marker_twice(head)
            ]
        right.append(rule)
        if namespace := misspellings.namespace(head):
            pattern = misspellings.with_whole_header_as_name(rule.pattern)
            wrong.append(rule._replace(pattern=pattern, when="garbled_name", namespace=namespace))
        if body == "arguments":
            wrong += [
                rule._replace(pattern=misspelled, when="declared_name", before=("{",), or_end=False)
                for misspelled in misspellings.without_last_marker(head)
            ]
    return right + wrong


def _could_be_prose(head: str, body: str, in_reasoning: bool) -> bool:
    """Whether a head is a call only if arguments follow it.

    Outside reasoning, two markers around a name are enough, because some tools take plain text.
    """
    if body != "arguments":
        return body == "pairs"
    return in_reasoning or sum(any(map(str.isalpha, word)) for word in words(head)) == 1


def _after_head(form: ReplyFormat, head: str, body: str) -> tuple[str, ...]:
    """What shows that a head is a call: the start of its arguments, or its end."""
    closers = _first_words(rule for rule in _closers(form) if len(rule.pattern) > 1)
    if body == "arguments":
        return (*closers, "{")
    # Where only a closer would end the name, the next call may stand in for a missing one.
    next_call = words(head)[:1] if head.endswith("{name}") else []
    openers = [pair.partition("{key}")[0] for pair in form.pairs]
    # A model that should write pairs may write JSON.
    return (*filter(words, openers), *closers, *next_call, '{ "', "{ }")


def _ignored_names(form: ReplyFormat, head: str) -> tuple[str, ...]:
    """An ignored marker may be a call's head with a fixed name, as `>>>all` in `>>>{name}`."""
    start = re.escape(head.partition("{name}")[0])
    found = (re.fullmatch(rf"{start}(\w+)\s*", marker) for marker in form.ignore)
    return tuple(match[1] for match in found if match)


def _call_starts(form: ReplyFormat, in_reasoning: bool = False) -> Iterator[Rule]:
    """What begins the first call: a list's opener counts only together with a call."""
    openers = [split(pattern).head + " " for pattern in form.call_lists] or [""]
    starts = [
        rule._replace(pattern=opener + rule.pattern)
        for opener in openers
        for rule in _call_heads(form, in_reasoning)
    ]
    yield from starts
    for rule in starts:
        for misspelled in misspellings.without_first_marker(rule.pattern):
            yield _for_declared_tools(rule)._replace(pattern=misspelled)


def _for_declared_tools(rule: Rule) -> Rule:
    """Where a call is a guess, it must name one of the prompt's tools."""
    return rule._replace(when="declared_name") if rule.when == "plausible_name" else rule


def _first_words(rules: Iterable[Rule]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for rule in rules for word in words(rule.pattern)[:1]))


def _by_place(rules: Iterable[Rule]) -> tuple[list[Rule], list[Rule]]:
    """The rules that count only before any content, and those that count anywhere."""
    listed = list(rules)
    at_start = [_spaced(rule) for rule in listed if rule.pattern.startswith(AT_START)]
    return at_start, [rule for rule in listed if not rule.pattern.startswith(AT_START)]


def _spaced(rule: Rule) -> Rule:
    return rule._replace(pattern=" " + rule.pattern.removeprefix(AT_START))


def _led(newlines: str, rule: Rule) -> Rule:
    return rule._replace(pattern=newlines + rule.pattern.lstrip())
