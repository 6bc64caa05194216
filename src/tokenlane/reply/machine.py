"""A format, compiled for one tokenizer: a scanner for each mode that `rules.py` lists."""

from functools import lru_cache
from weakref import WeakKeyDictionary

from tokenlane.errors import InvalidInput
from tokenlane.reply.arguments.elements import Tags
from tokenlane.reply.formats.declared import declared_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import split, tag_prefix, words
from tokenlane.reply.rules import FALLS_TO, Mode, Rules, rules_for, well_formed
from tokenlane.reply.scanner import Scanner, Sentinels
from tokenlane.tokenizer.core import Core

_PLAIN = ReplyFormat("plain")
MAX_MACHINES = 64


class _Scanners(dict[Mode, Scanner]):
    """Compiling takes a while, and many replies stay in two modes. So each waits for its use."""

    def __init__(self, rules: Rules, sentinels: Sentinels) -> None:
        self.rules = rules
        self._sentinels = sentinels

    def __missing__(self, mode: Mode) -> Scanner:
        scanner = Scanner(self.rules[mode], self._sentinels, anchored=mode in FALLS_TO)
        return self.setdefault(mode, scanner)


class Machine:
    """Never changes, so all the streams of a tokenizer and a format share one."""

    def __init__(
        self,
        sentinels: Sentinels,
        reply_format: ReplyFormat,
        parse_tools: bool,
        forgives: bool = True,
    ) -> None:
        self.format = reply_format
        self.sentinels = sentinels
        self.parse_tools = parse_tools
        self.quote = sentinels.as_sampled(reply_format.quote)
        self.tags = _tags(reply_format, sentinels)
        # The markers that end a `{skip}` in a call's head, which may hold any special token.
        self.skip_ends = {
            sentinels.as_sampled(call.rpartition("{skip}")[2])[:1]
            for call in reply_format.calls
            if "{skip}" in call
        }
        rules = rules_for(reply_format, sentinels, parse_tools)
        self.scanners = _Scanners(rules if forgives else well_formed(rules), sentinels)


class Machines:
    """One tokenizer's machines. It holds no reference to the tokenizer, so it dies with it."""

    def __init__(self, core: Core) -> None:
        tokens = core.pipeline.added_tokens
        _, self._fault = declared_format(core.info.tokenizer_config)

        @lru_cache(MAX_MACHINES)
        def build(reply_format: ReplyFormat, parse_tools: bool) -> Machine:
            sentinels = Sentinels(tokens, _markers(reply_format, parse_tools))
            return Machine(sentinels, reply_format, parse_tools)

        self._build = build

    def get(self, form: ReplyFormat | None, parse_tools: bool) -> Machine:
        if self._fault and (form is None or (parse_tools and not form.calls)):
            raise InvalidInput(self._fault, param="reply_format")
        return self._build(form or _PLAIN, parse_tools)


_MACHINES: WeakKeyDictionary[Core, Machines] = WeakKeyDictionary()


def machines_of(core: Core) -> Machines:
    return _MACHINES.get(core) or _MACHINES.setdefault(core, Machines(core))


def _tags(form: ReplyFormat, sentinels: Sentinels) -> Tags | None:
    """The markers of `{elements}`, if the format has that."""
    call = next((call for call in form.calls if split(call).body == "elements"), None)
    if call is None:
        return None
    closers = [word for pattern in (call, *form.call_lists) for word in words(split(pattern).tail)]
    next_call = [f"{word} " for word in words(call)[:1]]
    call_ends = tuple(map(sentinels.as_sampled, closers + next_call))
    return Tags(sentinels.as_sampled(tag_prefix(call)), call_ends)


def _markers(form: ReplyFormat, parse_tools: bool) -> list[str]:
    tools = (*form.calls, *form.call_lists, *form.pairs, form.quote) if parse_tools else ()
    return [word for pattern in (*form.reasoning, *form.ignore, *tools) for word in words(pattern)]
