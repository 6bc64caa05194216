"""What is wrong, or could be better, with an installation and a model."""

import asyncio
import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata

from packaging.requirements import Requirement

from tokenlane.chat.renderer import Renderer, source_of
from tokenlane.diagnosis.calls import check_calls
from tokenlane.diagnosis.chats import ASKED, NEXT, reply, user
from tokenlane.diagnosis.compare import Side, compare, side_of
from tokenlane.diagnosis.compare_ids import TRICKY_TEXTS
from tokenlane.diagnosis.findings import Finding
from tokenlane.diagnosis.headers import check_header
from tokenlane.diagnosis.history import check_history
from tokenlane.diagnosis.inspection import USES, Support, find_support, inspect_model
from tokenlane.diagnosis.markers import check_bos, check_markers
from tokenlane.diagnosis.stops import check_end_of_turn
from tokenlane.errors import InvalidInput, TokenlaneError
from tokenlane.model.encoder_config import ROUTES, read_encoder_config
from tokenlane.model.load import locate
from tokenlane.pool.jobs import encode
from tokenlane.pool.keywords import PoolOptions
from tokenlane.pool.pool import HEAVY, TokenizerPool, run
from tokenlane.pool.remote_worker import version_of
from tokenlane.pool.worker import describe
from tokenlane.tokenizer.backends import choose_backend
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

_PACKAGES = ("tokenlane", "tokenizers", "fastokens", "transformers", "ray")
_TEMPLATE_CHECKS = (
    check_markers,
    check_bos,
    check_end_of_turn,
    check_header,
    check_calls,
    check_history,
)
_CANNOT = {
    "chat": "It cannot chat.",
    "tools": "It cannot call tools.",
    "images": "It takes no images.",
}
_POOL_FIXES = {
    "thread": "Until that is fixed, --tokenizer-pool-size 0 needs no workers.",
    "process": "Until that is fixed, use --tokenizer-pool-type thread.",
    "ray": "On one machine, --tokenizer-pool-type process does the same without Ray.",
}


def examine(
    source: str,
    revision: str | None,
    pools: Sequence[PoolOptions],
    chat_template: str | None,
    other: str | None,
) -> Iterator[Finding]:
    """`pools` holds the keywords of each pool to try, and `other` is a model to compare with."""
    found = [f"{name} {version_of(name) or 'absent'}" for name in _PACKAGES]
    yield Finding("ok", "versions", ", ".join([f"Python {platform.python_version()}", *found]))
    yield from list(_conflicts()) or [Finding("ok", "conflicts", "These versions go together.")]
    try:
        tokenizer = Tokenizer.load(source, revision=revision)
    except TokenlaneError as error:
        yield Finding("problem", "model", "It cannot be loaded.", str(error))
        return
    except ImportError as error:
        fix = "Reinstall it: pip install --force-reinstall tokenlane"
        yield Finding("problem", "model", f"A library is broken ({describe(error)}).", fix)
        return
    yield Finding("ok", "model", f"{source} loads, with {tokenizer.vocab_size:,} ids.")
    renderer = Renderer(tokenizer, chat_template=chat_template)
    yield from _chat(renderer, source, revision, chat_template is not None)
    if other is not None:
        yield from _against(side_of(renderer, source, revision), other)
    yield from _sentence_files(tokenizer)
    yield _backend(tokenizer)
    yield _against_transformers(tokenizer, source, revision)
    for options in pools:
        yield asyncio.run(_try_pool(tokenizer, options))


def _conflicts() -> Iterator[Finding]:
    """What tokenlane, its extras and transformers ask for, against what is installed."""
    for owner in filter(version_of, ("tokenlane", "transformers")):
        for need in map(Requirement, dict.fromkeys(metadata.requires(owner) or ())):
            is_required = need.marker is None or need.marker.evaluate({"extra": ""})
            if (has := version_of(need.name)) is None:
                is_met = not is_required
            else:
                matters = is_required or owner == "tokenlane"
                is_met = not matters or need.specifier.contains(has, prereleases=True)
            if not is_met:
                wanted = f"{need.name}{need.specifier}"
                yield Finding(
                    "problem",
                    "conflicts",
                    f"{owner} needs {wanted}, but {has or 'none'} is installed.",
                    'pip install -U "tokenlane[transformers]"'
                    if "transformers" in (owner, need.name)
                    else f'pip install "{wanted}"',
                )


def _chat(
    renderer: Renderer, source: str, revision: str | None, has_other_template: bool
) -> Iterator[Finding]:
    info = core_of(renderer.tokenizer).info
    template = "its own template"
    if has_other_template:
        template = "the given template"
        try:
            given = source_of(renderer, None, has_tools=False)
        except InvalidInput as error:
            yield Finding("problem", "template", str(error))
            return
        info = replace(info, chat_templates={"default": given})
    elif info.built_in_template:
        template = f"the built-in template {info.built_in_template}"
    try:
        has_image_encoder = "image" in inspect_model(source, revision=revision).modalities
    except TokenlaneError as error:
        yield Finding("warning", "images", "The model cannot be inspected.", str(error))
        has_image_encoder = False
    support = find_support(info, has_image_encoder)
    if support.template_fault:
        yield Finding("problem", "template", support.template_fault)
    yield from _uses(support, template, has_image_encoder)
    # An embedding model or a reranker may have a template, but writes no replies.
    is_encoder = read_encoder_config(info, guesses_pooling=False).task
    if "chat" not in support.cannot and not is_encoder:
        yield from _template_checks(renderer)
    elif support.format_fault:
        yield Finding("problem", "calls", support.format_fault)


def _uses(support: Support, template: str, has_image_encoder: bool) -> Iterator[Finding]:
    """It is a warning if chat, or something that the model's files offer, does not work."""
    supported = support.template_supports or frozenset()
    format_name = support.reply_format and support.reply_format.name
    works = {
        "chat": f"It can chat, with {template}.",
        "tools": f"It can call tools, in the format {format_name}.",
        "images": "It takes images.",
    }
    is_fault = {
        "chat": True,
        "tools": "tools" in supported,
        # If the template writes images, the limit is tokenlane's and not the model's.
        "images": has_image_encoder and "images" not in supported,
    }
    for use in USES:
        reason = support.cannot.get(use)
        if reason is None:
            yield Finding("ok", use, works[use])
        elif is_fault[use]:
            yield Finding("warning", use, _CANNOT[use], reason)
        else:
            yield Finding("ok", use, f"{_CANNOT[use]} {reason}")


def _template_checks(renderer: Renderer) -> Iterator[Finding]:
    try:
        ASKED.prompt(renderer)
        ASKED.then(reply(), user(NEXT)).prompt(renderer)
    except InvalidInput as error:
        text = "It cannot write the history of a plain conversation: user, assistant, user."
        yield Finding("problem", "template", text, str(error))
        return
    for check in _TEMPLATE_CHECKS:
        yield check(renderer)


def _against(ours: Side, other: str) -> Iterator[Finding]:
    try:
        theirs = side_of(Renderer(Tokenizer.load(other)), other, None)
    except TokenlaneError as error:
        yield Finding("problem", "other model", "It cannot be loaded.", str(error))
        return
    yield Finding("ok", "other model", f"{other} loads, with {theirs.tokenizer.vocab_size:,} ids.")
    yield from compare(ours, theirs)


def _sentence_files(tokenizer: Tokenizer) -> Iterator[Finding]:
    """Only for an embedding model or a reranker."""
    config = read_encoder_config(core_of(tokenizer).info, guesses_pooling=False)
    topic = "embeddings"
    if config.unknown:
        yield Finding("warning", topic, "Its vectors or scores are refused.", config.refusal)
    elif config.task:
        text = f"It is a model for {ROUTES[config.task]}."
        if config.extras:
            text += f" It has {config.extras[0]}, which not every engine computes."
        yield Finding("ok", topic, text)


def _backend(tokenizer: Tokenizer) -> Finding:
    _, reason = choose_backend(core_of(tokenizer).pipeline)
    text = f"{tokenizer.backend}, because {reason}."
    if tokenizer.backend != "tokenizers-0":
        return Finding("ok", "backend", text)
    fix = 'Run tokenlane without transformers, and pip install "tokenizers>=1".'
    if not version_of("fastokens"):
        fix += ' Beside transformers, pip install "tokenlane[transformers]" adds fastokens.'
    return Finding("warning", "backend", f"{text} It is exact, but the slowest.", fix)


def _against_transformers(tokenizer: Tokenizer, source: str, revision: str | None) -> Finding:
    topic = "transformers"
    if not version_of("transformers"):
        return Finding("ok", topic, "Not compared: transformers is not installed.")
    folder, file = locate(source, revision)
    if file is None or file.name != "tokenizer.json":
        return Finding("ok", topic, "Not compared: the model has no tokenizer.json.")
    added = list(core_of(tokenizer).added_ids)
    probes = [*TRICKY_TEXTS, *(f"a {token} b{token}c" for token in added[:8])]
    try:
        theirs = _transformers_ids(str(folder.path), probes)
    except Exception as error:  # Whatever a broken installation raises is the finding.
        cause = " ".join(describe(error).split())
        fix = 'tokenlane works without it. To fix it: pip install -U "tokenlane[transformers]"'
        return Finding("warning", topic, f"It cannot load this model ({cause:.300}).", fix)
    ours = tokenizer.encode_batch(probes)
    differing = [trio for trio in zip(probes, theirs, ours, strict=True) if trio[1] != trio[2]]
    if not differing:
        return Finding("ok", topic, f"It gives the ids of the model's file on {len(probes)} texts.")
    text, their_ids, our_ids = differing[0]
    return Finding(
        "warning",
        topic,
        f"Its ids differ from the model's file on {len(differing)} of {len(probes)} texts. "
        f"For {text!r} it gives {their_ids}, and the file {our_ids}.",
        "tokenlane follows the file. To follow transformers, use Tokenizer.from_transformers.",
    )


def _transformers_ids(folder: str, texts: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    host = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return [host.encode(text) for text in texts]


async def _try_pool(tokenizer: Tokenizer, options: PoolOptions) -> Finding:
    topic = f"{options['kind']} pool"
    text = " ".join(TRICKY_TEXTS)
    try:
        async with TokenizerPool(tokenizer, **options) as pool:
            ids = await run(pool, encode, text, {}, chars=HEAVY)
    except TokenlaneError as error:
        return Finding("problem", topic, str(error), _POOL_FIXES[options["kind"]])
    if ids != tokenizer.encode(text):
        fix = "Install the same packages wherever workers run."
        return Finding("problem", topic, "A worker gives other ids than this process.", fix)
    return Finding("ok", topic, "It starts, and gives the right ids.")
