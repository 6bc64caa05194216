"""`CallGrammar`: the grammar of a reply's calls, for one tokenizer."""

from dataclasses import replace
from typing import Literal

from tokenlane.grammar.calls.replies import Replies, ToolSchema
from tokenlane.grammar.calls.to_gbnf import LLAMA_CPP_TOKEN, as_gbnf
from tokenlane.grammar.calls.to_lark import as_lark
from tokenlane.grammar.calls.to_structural_tag import as_structural_tag
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.core import Core

Notation = Literal["lark", "gbnf", "structural_tag"]


class CallGrammar:
    """Making one, or writing it, raises `Inexpressible` for a tool that is beyond it."""

    def __init__(
        self, core: Core, form: ReplyFormat, tools: list[ToolSchema], *, single: bool, lazy: bool
    ) -> None:
        self._core = core
        end_tokens = [
            token for token, token_id in core.added_ids.items() if token_id in core.end_ids
        ]
        ends = [end for end in form.ends if end in core.added_ids and end not in end_tokens]
        replies = Replies(form, tools, single, end_tokens)
        self._reply = replies.lazy() if lazy else replies.forced(ends)
        # The format whose reasoning may come before this grammar. A lazy grammar takes reasoning
        # as it takes any text, unless a call may follow it with no marker.
        self.after_reasoning: ReplyFormat | None = None
        if not lazy or replies.has_unmarked_calls:
            # A longer closer of reasoning would lead on to content.
            self.after_reasoning = replace(form, reasoning=sorted(form.reasoning, key=len)[:1])

    def written(self, notation: Notation) -> str:
        added_ids = self._core.added_ids
        match notation:
            case "lark":
                return as_lark(self._reply, added_ids, self._core.end_ids)
            case "gbnf":
                return as_gbnf(self._reply, added_ids, LLAMA_CPP_TOKEN)
            case "structural_tag":
                return as_structural_tag(self._reply, added_ids)
