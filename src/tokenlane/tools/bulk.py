"""Encoding a whole file, a line at a time, in order and in constant memory."""

import asyncio
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import msgspec

from tokenlane.chat.renderer import Renderer
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import TokenizerPool, run, status_of
from tokenlane.prompt import Prompt, count_ids, ids_json
from tokenlane.tools.bulk_files import open_input, open_output, position

Format = Literal["text", "jsonl"]
MAX_LINE_CHARS = 2**28
_BLOCK_CHARS = 2**19
_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_JSON_START = re.compile(r'\s*(\[\s*\{|\{\s*")')
_UTF_16 = re.compile(r"\0?[^\0]\0[^\0]\0")
_FIELDS = ("text", "prompt", "messages")


class Recipe(NamedTuple):
    """With no `format`, the file's suffix or else its first line decides."""

    format: Format | None = None
    field: str | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class Progress(NamedTuple):
    records: int = 0
    tokens: int = 0
    bytes_read: int = 0


class _Block(NamedTuple):
    first_number: int
    lines: list[str]
    chars: int
    bytes_read: int


async def encode_file(
    pool: TokenizerPool,
    source: Path | None,
    target: Path | None,
    recipe: Recipe,
    report: Callable[[Progress], None],
) -> Progress:
    """A path of None is the standard stream. The pool is opened once both files are."""
    with open_input(source) as file, open_output(target, source) as write:
        total = Progress()
        running: deque[asyncio.Task[tuple[bytes, Progress]]] = deque()

        async def write_oldest() -> None:
            nonlocal total
            data, (records, tokens, bytes_read) = await running.popleft()
            await asyncio.to_thread(write, data)
            total = Progress(total.records + records, total.tokens + tokens, bytes_read)
            report(total)

        async with pool:
            blocks = _blocks(file)
            # Each worker has one block to encode and one waiting, which bounds the memory.
            ahead = 2 * status_of(pool).size
            try:
                while block := await asyncio.to_thread(next, blocks, None):
                    recipe = recipe._replace(format=recipe.format or _format(source, block, recipe))
                    running.append(asyncio.create_task(_send(pool, block, recipe)))
                    if len(running) > ahead:
                        await write_oldest()
                while running:
                    await write_oldest()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)
    return total


def render_request(
    renderer: Renderer, request: Mapping[str, Any], add_generation_prompt: bool
) -> Prompt:
    """`request` has the fields of a chat request."""
    for flag in ("add_generation_prompt", "continue_final_message"):
        if not isinstance(request.get(flag), bool | None):
            raise InvalidInput(f"{flag} must be true or false.", param=flag)
    variables = request.get("chat_template_kwargs")
    if request.get("documents") is not None and isinstance(variables or {}, dict):
        variables = {**(variables or {}), "documents": request["documents"]}
    return renderer.render(
        request.get("messages", ()),
        tools=request.get("tools"),
        tool_choice=request.get("tool_choice"),
        add_generation_prompt=add_generation_prompt and request.get("add_generation_prompt"),
        continue_final_message=bool(request.get("continue_final_message")),
        reasoning_effort=request.get("reasoning_effort"),
        template_kwargs=variables,
        chat_template=request.get("chat_template"),
        max_prompt_tokens=request.get("max_prompt_tokens"),
        overflow=request.get("overflow", "error"),
    )


def _blocks(file: TextIO) -> Iterator[_Block]:
    number = 1
    while True:
        lines = []
        chars = 0
        try:
            while chars < _BLOCK_CHARS and (line := file.readline(MAX_LINE_CHARS + 1)):
                lines.append(line)
                chars += len(line)
        except OSError as error:
            raise InvalidInput(f"Cannot read the input: {error}.", param="input") from error
        if not lines:
            return
        if number == 1 and _UTF_16.match(lines[0]):
            raise _bad_line(1, "It looks like UTF-16. Convert the file to UTF-8.")
        if len(lines[-1]) > MAX_LINE_CHARS:
            raise _bad_line(number + len(lines) - 1, f"It is over {MAX_LINE_CHARS} characters.")
        if not all(map(str.isspace, lines)):
            yield _Block(number, lines, chars, position(file))
        number += len(lines)


def _format(source: Path | None, block: _Block, recipe: Recipe) -> Format:
    if recipe.field is not None:
        return "jsonl"
    if source and (known := _SUFFIXES.get(source.suffix.lower())):
        return known
    return "jsonl" if _JSON_START.match(next(filter(str.strip, block.lines))) else "text"


async def _send(pool: TokenizerPool, block: _Block, recipe: Recipe) -> tuple[bytes, Progress]:
    try:
        return await run(pool, _encode_block, block, recipe, chars=block.chars)
    except PoolError as error:
        last = block.first_number + len(block.lines) - 1
        raise PoolError(f"Lines {block.first_number} to {last}: {error}") from error


def _encode_block(renderer: Renderer, block: _Block, recipe: Recipe) -> tuple[bytes, Progress]:
    rows = []
    tokens = 0
    for number, line in enumerate(block.lines, block.first_number):
        if line.isspace():
            continue
        try:
            row = _encode_line(renderer, line.removesuffix("\n").removesuffix("\r"), recipe)
            rows.append(msgspec.json.encode(row))
        except InvalidInput as error:
            raise _bad_line(number, str(error)) from None
        except UnicodeEncodeError:
            raise _bad_line(number, "Its id has half of a surrogate pair. Fix it.") from None
        tokens += row["count"]
    return b"\n".join([*rows, b""]), Progress(len(rows), tokens, block.bytes_read)


def _encode_line(renderer: Renderer, line: str, recipe: Recipe) -> dict[str, Any]:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InvalidInput("It is not UTF-8. Convert the file to UTF-8.") from None
    record = _parse(line) if recipe.format == "jsonl" else line
    fields = record if isinstance(record, dict) else {}
    content = _content(record, recipe.field) if isinstance(record, dict) else record
    row = {"id": fields["id"]} if "id" in fields else {}
    if isinstance(content, str):
        ids = renderer.tokenizer.encode(content, add_special_tokens=recipe.add_special_tokens)
        return row | {"count": len(ids), "tokens": ids}
    if not isinstance(content, list):
        raise InvalidInput(f"Expected a text or a list of messages, not {json.dumps(content):.40}.")
    prompt = render_request(renderer, fields | {"messages": content}, recipe.add_generation_prompt)
    return row | {"count": count_ids(prompt), "tokens": msgspec.Raw(ids_json(prompt))}


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(
        f"It is not valid JSON ({cause}). Put one whole JSON value on each line, or pass "
        "--format text."
    )


def _content(record: dict[str, Any], field: str | None) -> object:
    wanted = _FIELDS if field is None else (field,)
    found = [name for name in wanted if record.get(name) is not None]
    if len(found) == 1:
        return record[found[0]]
    has = " and ".join(map(repr, found)) or f"no value for {' or '.join(map(repr, wanted))}"
    raise InvalidInput(f"It has {has}. Name one of {list(record)!r:.200} with --field.")


def _bad_line(number: int, problem: str) -> InvalidInput:
    return InvalidInput(f"Line {number}: {problem}", param="input")
