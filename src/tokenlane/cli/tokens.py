"""`encode`, `decode`, `count` and `render`."""

import json
import re
import sys
from typing import Annotated, Any

from typer import Argument, Option

from tokenlane.chat.renderer import Renderer
from tokenlane.cli import bulk
from tokenlane.cli.flags import AsJson, ChatTemplate, File, ModelArgument, Revision
from tokenlane.cli.terminal import (
    print_coloured,
    print_exactly,
    print_json,
    read_input,
    warn,
)
from tokenlane.datasets.formats import format_of
from tokenlane.datasets.requests import render_request
from tokenlane.datasets.rows import BulkOptions
from tokenlane.errors import InvalidInput
from tokenlane.generation.pool_flags import PoolFlags
from tokenlane.generation.settings import template_source
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

TextArgument = Annotated[str | None, Argument(help="The text. Without it, standard input is read.")]
Special = Annotated[bool, Option(help="Add the model's BOS and EOS.")]


def encode(
    model: ModelArgument,
    text: TextArgument = None,
    file: File = None,
    add_special_tokens: Special = True,
    as_json: AsJson = False,
    revision: Revision = None,
    inputs: bulk.Inputs = None,
    output: bulk.OutputFlag = None,
    form: bulk.FormatFlag = None,
    field: bulk.Field = None,
    labels: bulk.Labels = False,
    dpo: bulk.Dpo = False,
    bad_records: bulk.BadRecords = None,
    chat_template: ChatTemplate = None,
    add_generation_prompt: bulk.GenerationPrompt = True,
    training: bulk.TrainingFlags = bulk.TrainingFlags(),
    pool_flags: PoolFlags = PoolFlags(),
) -> None:
    """Print the token ids of a text, or with --input those of each record of a data set."""
    pool = vars(pool_flags).values()
    if not inputs:
        switches = (labels or None, dpo or None, _if_given(training))
        _refuse_data_set_flags(output, form, field, bad_records, chat_template, *switches, *pool)
        tokenizer = Tokenizer.load(model, revision=revision)
        _encode_one(tokenizer, read_input(text, file), add_special_tokens, as_json)
        return
    options = BulkOptions(
        format=form,
        field=field,
        add_special_tokens=add_special_tokens,
        add_generation_prompt=add_generation_prompt,
        makes="dpo" if dpo else "labels" if labels else "prompts",
        columns=training.columns,
        labelling=training.labelling,
    )
    bulk.check_flags(options, has_one_text=text is not None or file is not None)
    files = bulk.name_files(inputs, output, bad_records)
    tokenizer = Tokenizer.load(model, revision=revision)
    workers = bulk.new_pool(tokenizer, chat_template, training.reply_format, pool_flags)
    totals = bulk.run_job(workers, files, options)
    bulk.print_encoded(totals, core_of(tokenizer).info.context_length)


def _if_given(training: bulk.TrainingFlags) -> bulk.TrainingFlags | None:
    return None if training == bulk.TrainingFlags() else training


def _refuse_data_set_flags(*values: object) -> None:
    if any(value is not None for value in values):
        raise InvalidInput("The flags for a data set need --input FILE.", param="input")


def _encode_one(tokenizer: Tokenizer, text: str, add_special_tokens: bool, as_json: bool) -> None:
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if as_json:
        spellings = list(map(core_of(tokenizer).spelling, ids))
        print_json({"count": len(ids), "tokens": ids, "token_strs": spellings})
        return
    if sys.stdout.isatty():
        print_coloured(Renderer(tokenizer), ids)
    print(*ids)


def decode(
    model: ModelArgument,
    ids: Annotated[list[str] | None, Argument(help="Ids, or what `encode` printed.")] = None,
    file: File = None,
    skip_special_tokens: Annotated[bool, Option(help="Leave special tokens out.")] = False,
    as_json: AsJson = False,
    revision: Revision = None,
) -> None:
    """Print the text of some token ids."""
    tokenizer = Tokenizer.load(model, revision=revision)
    numbers = _parse_ids(read_input(" ".join(ids) if ids else None, file))
    text = tokenizer.decode(numbers, skip_special_tokens=skip_special_tokens)
    if as_json:
        print_json({"prompt": text})
    elif sys.stdout.isatty():
        skipped = core_of(tokenizer).vocabulary().special_ids if skip_special_tokens else ()
        print_coloured(Renderer(tokenizer), [i for i in numbers if i not in skipped])
    else:
        print_exactly(text)


def count(
    model: ModelArgument,
    text: TextArgument = None,
    file: File = None,
    add_special_tokens: Special = True,
    as_json: AsJson = False,
    revision: Revision = None,
    inputs: bulk.Inputs = None,
    form: bulk.FormatFlag = None,
    field: bulk.Field = None,
    bad_records: bulk.BadRecords = None,
    max_model_len: bulk.MaxModelLen = None,
    show: bulk.Show = 0,
    chat_template: ChatTemplate = None,
    add_generation_prompt: bulk.GenerationPrompt = True,
    training: bulk.TrainingFlags = bulk.TrainingFlags(),
    pool_flags: PoolFlags = PoolFlags(),
) -> None:
    """Print how many tokens a text has, or with --input how long a data set's records are."""
    pool = vars(pool_flags).values()
    if not inputs:
        others = (max_model_len, show or None, _if_given(training))
        _refuse_data_set_flags(form, field, bad_records, chat_template, *others, *pool)
        tokenizer = Tokenizer.load(model, revision=revision)
        _count_one(tokenizer, read_input(text, file), add_special_tokens, as_json)
        if file and format_of(file) not in (None, "text"):
            warn(f"{file} is counted as one text. To count its records, pass it with --input.")
        return
    options = BulkOptions(
        format=form,
        field=field,
        add_special_tokens=add_special_tokens,
        add_generation_prompt=add_generation_prompt,
        makes="counts",
        columns=training.columns,
        labelling=training.labelling,
        shown=show,
    )
    bulk.check_flags(options, has_one_text=text is not None or file is not None)
    files = bulk.name_files(inputs, None, bad_records)
    tokenizer = Tokenizer.load(model, revision=revision)
    workers = bulk.new_pool(tokenizer, chat_template, training.reply_format, pool_flags)
    totals = bulk.run_job(workers, files, options)
    bulk.print_shown(tokenizer, totals, as_json)
    bulk.print_counts(totals, max_model_len or core_of(tokenizer).info.context_length, as_json)


def _count_one(tokenizer: Tokenizer, text: str, add_special_tokens: bool, as_json: bool) -> None:
    total = len(tokenizer.encode(text, add_special_tokens=add_special_tokens))
    if as_json:
        print_json({"count": total, "max_model_len": core_of(tokenizer).info.context_length})
    else:
        print(total)


def render(
    model: ModelArgument,
    chat: Annotated[
        str | None,
        Argument(help="JSON messages, a JSON chat request, or the text of one user message."),
    ] = None,
    file: File = None,
    chat_template: ChatTemplate = None,
    add_generation_prompt: Annotated[bool, Option(help="Open the assistant's turn.")] = True,
    as_json: AsJson = False,
    revision: Revision = None,
) -> None:
    """Print the prompt that a chat becomes."""
    tokenizer = Tokenizer.load(model, revision=revision)
    request = _parse_chat(read_input(chat, file), bool(file and file.suffix == ".json"))
    renderer = Renderer(tokenizer, chat_template=template_source(chat_template), cache_bytes=0)
    prompt = render_request(renderer, request, add_generation_prompt)
    if as_json:
        print_json({"count": len(prompt.ids), "tokens": prompt.ids, "prompt": prompt.text})
    elif sys.stdout.isatty():
        print_coloured(renderer, prompt.ids)
    else:
        print_exactly(prompt.text)


def _parse_ids(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return _parse_json(text).get("tokens")
    # Whatever is not a number goes on as it is, for `decode` to name in its error.
    words = re.findall(r"[^\s,\[\]]+", text)
    return [int(word) if re.fullmatch(r"-?[0-9]{1,30}", word) else word for word in words]


def _parse_chat(text: str, is_json: bool) -> dict[str, Any]:
    """A chat request. A text that does not start like JSON is taken for one user message."""
    if text and not is_json and not re.match(r'\s*(\[\s*[{\]]|\{\s*")', text):
        return {"messages": [{"role": "user", "content": text}]}
    value = _parse_json(text)
    return value if isinstance(value, dict) else {"messages": value}


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The input is not valid JSON: {error}.", param="file") from None
