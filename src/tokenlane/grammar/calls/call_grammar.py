"""`CallGrammar`: the grammar of a reply's calls, for one tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokenlane.grammar.calls.replies import Replies, ToolSchema
from tokenlane.grammar.calls.to_gbnf import LLAMA_CPP_TOKEN, as_gbnf
from tokenlane.grammar.calls.to_lark import as_lark
from tokenlane.grammar.calls.to_structural_tag import as_structural_tag
from tokenlane.grammar.calls.tree import Inexpressible, Json
from tokenlane.grammar.refusals import Unsupported
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.schemas import Schema, move_under
from tokenlane.tokenizer.core import Core


class CallGrammar:
    """Making one, or writing it, raises `Unsupported` for a tool that is beyond it."""

    def __init__(
        self,
        core: Core,
        form: ReplyFormat,
        schemas: dict[str, Schema],
        *,
        single: bool,
        lazy: bool,
        answer: Schema | None = None,
    ) -> None:
        """`schemas` has those of the tools' arguments, by the tools' names. They are changed.

        With an `answer`, a reply that is not `lazy` may be that in place of calls.
        """
        self._core = core
        self._written: dict[str, str] = {}
        tools = []
        for index, (name, schema) in enumerate(schemas.items()):
            move_under(schema, f"tool{index}")
            tools.append(ToolSchema(name, schema, {"$defs": {f"tool{index}": schema}}))
        end_tokens = [
            token for token, token_id in core.added_ids.items() if token_id in core.end_ids
        ]
        ends = [end for end in form.ends if end in core.added_ids and end not in end_tokens]
        with _refusing():
            replies = Replies(form, tools, single, end_tokens)
            self._reply = replies.lazy() if lazy else replies.forced(ends, answer)
        # The format whose reasoning may come before this grammar. A lazy grammar takes reasoning
        # as it takes any text, unless a call may follow it with no marker.
        self.after_reasoning: ReplyFormat | None = None
        if not lazy or replies.has_unmarked_calls:
            # A longer closer of reasoning would lead on to content.
            self.after_reasoning = replace(form, reasoning=sorted(form.reasoning, key=len)[:1])

    def written(self, notation: str) -> str:
        if notation not in self._written:
            self._written[notation] = self._write(notation)
        return self._written[notation]

    def _write(self, notation: str) -> str:
        added_ids = self._core.added_ids
        with _refusing():
            if notation == "lark":
                return as_lark(self._reply, added_ids, self._core.end_ids)
            if notation == "gbnf":
                return as_gbnf(self._reply, added_ids, LLAMA_CPP_TOKEN)
            return as_structural_tag(self._reply, added_ids)


def schema_as_gbnf(schema: Schema) -> str:
    try:
        return as_gbnf(Json(schema), {}, LLAMA_CPP_TOKEN)
    except (Inexpressible, RecursionError) as error:
        raise Unsupported(
            f"This json_schema cannot be written as GBNF: {error}. Change it.", param="json_schema"
        ) from None


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        raise Unsupported(f"{error} Change it, or turn strict off.", param="tools") from None
    except RecursionError:
        raise Unsupported("A tool is nested too deeply. Simplify it.", param="tools") from None
