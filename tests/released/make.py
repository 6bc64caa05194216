"""Make the folder of a release. It stands for what users have stored, so it is made only once.

From the root of the repository, with that release's source in OLD and transformers installed:

    PYTHONPATH=OLD/src python -m tests.released.make NAME

`model/` is a tokenizer with one token for each byte and each marker, and one named chat template
for each of the formats that the first release had.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenlane
from tests.released import samples, surface
from tests.released.samples import HERE, MODEL
from tests.reply.formats.vectors import BOTH, CALL_F, FAMILIES, THOUGHT
from tests.reply.replies import TOOLS
from tests.serving import serve

# One format for each way to write arguments.
FORMATS = ["hermes", "glm", "gemma_4", "gpt_oss", "mistral", "python_list"]


def write_pickles(folder):
    from tokenlane.integrations.transformers import AutoTokenizer

    (folder / "pickles").mkdir()
    values = samples.values() | {"adapter": AutoTokenizer.from_pretrained(samples.RELATIVE_MODEL)}
    for name, value in values.items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_bulk_output(folder):
    files = ["--input", HERE / "bulk_input.jsonl", "--output", folder / "bulk_output.jsonl"]
    subprocess.run([sys.executable, "-m", "tokenlane", "encode", MODEL, *files], check=True)


def chat_cases():
    """The name of each case, what the model writes, and the request's own fields."""
    for name in FORMATS:
        yield name, FAMILIES[name].replies[0].text, {"chat_template": name, "tools": TOOLS}
    text = FAMILIES["hermes"].replies[0].text
    forced = {"chat_template": "hermes", "tools": TOOLS, "tool_choice": "required"}
    yield "required", text, forced
    yield "required_as_list", f"{THOUGHT} [{BOTH}]", forced
    yield "required_in_brackets", "[f(n=2)]", forced | {"chat_template": "python_list"}
    either = forced | {"tool_choice": "auto", "response_format": {"type": "json_object"}}
    yield "list_or_object", f"{THOUGHT}[{CALL_F}]", either
    yield "object_or_list", f'{THOUGHT}{{"a": [1]}}', either
    yield "stop", "<think>END</think>EN 🦉 END more", {"chat_template": "hermes", "stop": ["END"]}


def record(server, tokenizer, path, text, route, request):
    """Stream one id at a time, and keep each state that differs in more than its count."""
    steps, ids, choices, seen, state = [], [], [], set(), None
    for token_id in tokenizer.encode(text + "</s>"):
        answer = samples.derender(server, route, request, {0: [token_id]}, state)
        state = answer["stream_state"]
        ids.append(token_id)
        choices += answer["chunk"]["choices"]
        position = json.dumps(json.loads(state["choices"]["0"]["stream"]) | {"token_count": 0})
        if position not in seen:
            seen.add(position)
            sent = [samples.said(choice) for choice in choices if samples.said(choice)]
            steps.append({"ids": ids, "sent": sent, "state": state["choices"]["0"]})
            ids, choices = [], []
    head = {"route": route, "request": request, "text": text, "version": state["version"]}
    lines = [json.dumps(line, separators=(",", ":")) for line in (head, *steps)]
    path.with_suffix(".jsonl").write_text("\n".join(lines) + "\n")


def write_states(folder):
    states = folder / "states"
    states.mkdir()
    tokenizer, ask = tokenlane.Tokenizer.load(MODEL), {"messages": samples.CHAT}
    with serve(MODEL) as server:
        for name, text, request in chat_cases():
            record(server, tokenizer, states / name, text, "chat", ask | request)
        request = {"prompt": "x", "stop": ["END", "🦉!"], "echo": True}
        record(server, tokenizer, states / "text_stop", "EN 🦉 END more", "text", request)
    ask |= {"tools": TOOLS}
    with serve(MODEL, "--reply-format", "minimax_m3") as server:
        text = FAMILIES["minimax_m3"].replies[0].text
        record(server, tokenizer, states / "minimax_m3", text, "chat", ask)
    with (
        tempfile.TemporaryDirectory() as copy,
        serve(samples.declaring_model(Path(copy))) as server,
    ):
        text = f"<plan>Hm</plan>Ok🦉<use>{CALL_F}</use>"
        record(server, tokenizer, states / "declared", text, "chat", ask)


def write_surface(folder):
    with serve(MODEL) as server:
        routes = surface.routes(server)
    parts = {"library": surface.library(), "commands": surface.commands(), "routes": routes}
    for name, part in parts.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(part.items())]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = HERE / sys.argv[1]
    release.mkdir()
    write_pickles(release)
    write_bulk_output(release)
    write_states(release)
    write_surface(release)
