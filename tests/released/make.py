"""Make the files in this folder. They stand for what users have stored, so never make them anew.

From the root of the repository, with the source of release 37c3bcb in OLD:

    PYTHONPATH=OLD/src python -m tests.released.make
"""

import inspect
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenlane
from tests.formats.vectors import BOTH, CALL_F, FAMILIES, marker_tokens
from tests.released import samples, surface
from tests.released.samples import HERE, MODEL
from tests.reply.replies import TOOLS
from tests.serving import serve

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ '<s>' + m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content or [] %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{{ '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)


def write_model():
    """One token for each byte and each marker, and one named chat template for each format."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = ["<s>", "</s>", "<image>"]
    added = [
        {"id": 256 + at, "content": text, "special": text in special or "|" in text, **flags}
        for at, text in enumerate([*special, *marker_tokens()])
    ]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    templates = {"default": TEMPLATE} | {
        name: f"{{# {' '.join(family.signs[0])} #}}{TEMPLATE}" for name, family in FAMILIES.items()
    }
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            "pre_tokenizer": level | {"use_regex": True},
            "decoder": level | {"use_regex": True},
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {
            "eos_token": "</s>",
            "chat_template": [{"name": name, "template": t} for name, t in templates.items()],
        },
        "config.json": {
            "model_type": "llava",
            "max_position_embeddings": 4096,
            "vision_config": {"image_size": 28, "patch_size": 14},
        },
    }
    MODEL.mkdir(exist_ok=True)
    for name, content in files.items():
        (MODEL / name).write_text(json.dumps(content, ensure_ascii=False) + "\n")


def write_pickles():
    (HERE / "pickles").mkdir(exist_ok=True)
    for name, value in samples.values().items():
        (HERE / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_bulk_output():
    records = [{"text": "An owl 🦉", "id": 7}, "<s>", {"messages": samples.CHAT, "id": "é"}]
    (HERE / "bulk_input.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    files = ["--input", HERE / "bulk_input.jsonl", "--output", HERE / "bulk_output.jsonl"]
    subprocess.run([sys.executable, "-m", "tokenlane", "encode", MODEL, *files], check=True)


def chat_cases():
    """The name of each case, what the model writes, and the request's own fields."""
    for name, family in FAMILIES.items():
        tools = {"tools": TOOLS} if family.replies[0].calls else {}
        yield name, family.replies[0].text, {"chat_template": name, **tools}
    text, name_last = (reply.text for reply in FAMILIES["hermes"].replies)
    request = {"chat_template": "hermes", "tools": TOOLS}
    named = {"type": "function", "function": {"name": "f"}}
    yield "name_last", name_last, request
    yield "required", text, request | {"tool_choice": "required"}
    yield "named", name_last, request | {"tool_choice": named}
    yield "required_as_list", f"[{BOTH}]", request | {"tool_choice": "required"}
    yield "no_calls", text, request | {"tool_choice": "none"}
    yield "stop", "<think>END</think>EN 🦉 END more", request | {"stop": ["END", "🦉!"]}
    yield "plain_chat", "An 🦉 EN END more", {"stop": "END", "include_stop_str_in_output": True}


def record(server, tokenizer, name, text, route, request):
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
    (HERE / "states" / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


def write_states():
    (HERE / "states").mkdir(exist_ok=True)
    tokenizer, ask = tokenlane.Tokenizer.load(MODEL), {"messages": samples.CHAT}
    with serve(MODEL) as server:
        for name, text, request in chat_cases():
            record(server, tokenizer, name, text, "chat", ask | request)
        record(server, tokenizer, "text", "An 🦉 é", "text", {"prompt": "x"})
        request = {"prompt": "x", "stop": ["END", "🦉!"], "echo": True}
        record(server, tokenizer, "text_stop", "EN 🦉 END more", "text", request)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(samples.declaring_model(Path(folder))) as server,
    ):
        text = f"<plan>Hm</plan>Ok🦉<use>{CALL_F}</use>"
        record(server, tokenizer, "declared", text, "chat", ask | {"tools": TOOLS})


def write_surface():
    with serve(MODEL) as server:
        routes = surface.routes(server)
    parts = {"library": surface.library(), "commands": surface.commands(), "routes": routes}
    for name, part in parts.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(part.items())]
        (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if "service/inspection" not in inspect.getfile(tokenlane.ModelReport):
        sys.exit("Put the source of release 37c3bcb first on PYTHONPATH.")
    write_model()
    write_pickles()
    write_bulk_output()
    write_states()
    write_surface()
