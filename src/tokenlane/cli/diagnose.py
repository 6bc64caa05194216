"""`inspect` and `doctor`."""

import json
import os
from typing import Annotated

from rich.console import Console
from rich.text import Text
from typer import Argument, Exit, Option

from tokenlane.cli.flags import AsJson, ChatTemplate, ModelArgument, Revision
from tokenlane.cli.terminal import print_json
from tokenlane.generation.pool_flags import DoctorPoolFlags
from tokenlane.generation.settings import template_source

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def inspect(
    model: Annotated[str, Argument(help="A hub id, a folder or a GGUF file.")],
    *,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    modality: Annotated[
        list[str] | None,
        Option(help="Override the files: text, image, video or audio. May be repeated."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what a model takes, and whether it can chat and call tools, without its weights."""
    from tokenlane.diagnosis.inspection import USES, inspect_model

    report = inspect_model(model, revision=revision, modalities=modality or None).to_dict()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    supports = report["template_supports"]
    template = "none"
    if supports is not None:
        template = ", ".join(supports) or "plain turns"
    if report["built_in_template"]:
        template += f" (built in: {report['built_in_template']})"
    cannot = report["cannot"]
    rows = [
        ("Model", report["name"]),
        ("Modalities", ", ".join(report["modalities"])),
        *((f"  {name}", "; ".join(signs)) for name, signs in report["evidence"].items()),
        ("Context length", report["context_length"] or "not stated"),
        ("End ids", ", ".join(map(str, report["end_ids"])) or "not stated"),
        ("Chat template", template),
        ("Reply format", report["reply_format"] or "plain text"),
        *((name.title(), f"no. {cannot[name]}" if name in cannot else "yes") for name in USES),
        *(("Problem", problem) for problem in report["problems"]),
    ]
    for label, value in rows:
        print(f"{label:<16}{_printable(str(value))}")


def doctor(
    model: ModelArgument,
    *,
    revision: Revision = None,
    chat_template: ChatTemplate = None,
    against: Annotated[
        str | None,
        Option(help="Another model, which must have the same ids, prompts, stop ids and masks."),
    ] = None,
    as_json: AsJson = False,
    pool_flags: DoctorPoolFlags = DoctorPoolFlags(size=1),
) -> None:
    """Check a model's tokenizer and template, and the installation. A problem exits with 1."""
    from tokenlane.diagnosis.doctor import examine

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    chosen = pool_flags.keywords()
    pools = [chosen]
    if pool_flags.kind is None and chosen["kind"] == "thread":
        pools.append({**chosen, "kind": "process"})
    findings = []
    console = Console(soft_wrap=True)
    for finding in examine(model, revision, pools, template_source(chat_template), against):
        findings.append(finding)
        if not as_json:
            level = (f"{finding.level:<9}", _COLOURS[finding.level])
            fix = f"\n{'':<23}Fix: {_printable(finding.fix)}" if finding.fix else ""
            text = f"{finding.topic:<14}{_printable(finding.text)}{fix}"
            console.print(Text.assemble(level, text))
    if as_json:
        print_json([finding.to_dict() for finding in findings])
    raise Exit(int(any(finding.level == "problem" for finding in findings)))


def _printable(text: str) -> str:
    """A model's files must not drive the terminal, so what is not printable shows as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
