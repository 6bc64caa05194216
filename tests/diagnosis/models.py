"""Tiny chat models to break, and what `doctor` says of them."""

import json
from types import SimpleNamespace

from tests.cli.command import call
from tests.model.writers import tiny_folder

NO_WORKERS = ("--tokenizer-pool-type", "thread", "--tokenizer-pool-size", "0")
# The tiny vocabulary has <s> and </s> at 257 and 258, and these come after them.
MARKERS = ("<|open|>", "<|close|>", "<|pause|>")
OPEN, CLOSE, PAUSE = 259, 260, 261
GENERATION = "{% if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}"
CALL = '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'  # noqa: E501
TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<|open|>system\n{{ tools | tojson }}<|close|>{% endif %}"
    "{% for m in messages %}"
    "{{ '<|open|>' + m.role + '\\n' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
    "{{ '<|close|>\\n' }}"
    "{% endfor %}" + GENERATION
)


def edited(old, new, template=TEMPLATE):
    assert old in template
    return template.replace(old, new)


def chat_model(path, template=TEMPLATE, markers=MARKERS, files=(), **config):
    settings = {
        "bos_token": "<s>",
        "eos_token": "<|close|>",
        "add_bos_token": True,
        "chat_template": template,
        "added_tokens_decoder": {
            str(token_id): {"content": marker, "special": True}
            for token_id, marker in enumerate(markers, OPEN)
        },
    }
    return tiny_folder(path, {"tokenizer_config.json": settings | config, **dict(files)})


def findings(source, *flags):
    """By their topics. A pool of no workers is quick to try."""
    pool = () if "--tokenizer-pool-type" in flags else NO_WORKERS
    done = call("doctor", source, "--json", *pool, *flags)
    found = {each["topic"]: SimpleNamespace(**each) for each in json.loads(done.stdout)}
    assert done.returncode == any(each.level == "problem" for each in found.values())
    return found


def faults(source, *flags):
    """The text of each warning and problem of the model, by its topic. Each must have a fix."""
    found = {}
    for topic, finding in findings(source, *flags).items():
        if finding.level != "ok" and topic not in ("backend", "transformers"):
            assert finding.mend
            found[topic] = f"{finding.level}: {finding.text}"
    return found
