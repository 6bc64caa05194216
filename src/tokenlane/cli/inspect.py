"""`tokenlane inspect`."""

import json
from typing import Annotated

import typer


def inspect(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    *,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    modality: Annotated[
        list[str] | None,
        typer.Option(help="Override the files: text, image, video or audio. May be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what a model takes, and whether it can chat and call tools, without its weights."""
    from tokenlane.diagnosis.abilities import ABILITIES
    from tokenlane.diagnosis.inspection import inspect_model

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
        *((name.title(), f"no. {cannot[name]}" if name in cannot else "yes") for name in ABILITIES),
        *(("Problem", problem) for problem in report["problems"]),
    ]
    for label, value in rows:
        print(f"{label:<16}{value}")
