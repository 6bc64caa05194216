import re

import pytest

from tests.cli.command import call
from tests.diagnosis.models import (
    CALL,
    CLOSE,
    GENERATION,
    MARKERS,
    NO_WORKERS,
    PAUSE,
    TEMPLATE,
    chat_model,
    edited,
    faults,
    findings,
)
from tests.model.sentence_files import modules
from tests.model.writers import tiny_gguf, tiny_tokenizer
from tests.support import DATA_MODELS, data, data_files, folder

pytestmark = pytest.mark.usefixtures("without_transformers")

CONTENT = "{{ m.content }}"
END = "{{ '<|close|>\\n' }}"
IS_REPLY = "m.role == 'assistant'"
# No headers, and the system prompt in the last user's turn.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
ROLE_TOKENS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' + m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def prompting(text, template=TEMPLATE):
    prompt = f"{{% if add_generation_prompt %}}{{{{ {text!r} }}}}{{% endif %}}"
    return edited(GENERATION, prompt, template)


def stopping(*ids, file="generation_config.json"):
    return {file: {"eos_token_id": list(ids)}}


def channels(last_end):
    """A reply names its channel, and <|close|> ends reasoning too."""
    return prompting(
        "<|open|>assistant",
        "{% for m in messages %}{% if m.thinking %}<|open|>assistant<|channel|>analysis<|message|>"
        "{{ m.thinking }}<|close|>{% endif %}<|open|>{{ m.role }}"
        f"{{% if {IS_REPLY} %}}<|channel|>final{{% endif %}}<|message|>{CONTENT}"
        f"{{{{ {last_end!r} if loop.last and {IS_REPLY} else '<|close|>' }}}}{{% endfor %}}"
        + GENERATION,
    )


CHANNELS = {"template": channels("<|pause|>"), "markers": (*MARKERS, "<|channel|>", "<|message|>")}
SOUND = {
    "a template's BOS beside add_bos_token, and calls in plain tags": {},
    "the end of a turn only in generation_config.json": {
        "eos_token": "</s>",
        "files": stopping(258, CLOSE),
    },
    "an EOS after the last turn": {
        "template": TEMPLATE + "{{ '' if add_generation_prompt else eos_token }}",
        "eos_token": "</s>",
    },
    "a prompt that opens reasoning": {"template": prompting("<|open|>assistant\n<think>\n")},
    "a prompt that closes reasoning": {"template": prompting("<|open|>assistant\n<think></think>")},
    "reasoning only in the newest turn": {
        "template": edited(
            CONTENT,
            f"{{% if {IS_REPLY} and loop.revindex < 3 %}}<think>\n{{{{ m.reasoning_content }}}}\n"
            "</think>\n\n{% endif %}" + CONTENT,
        )
    },
    "a tag around the answer": {
        "template": edited(
            CONTENT,
            f"{{% if {IS_REPLY} and m.content %}}<answer>{CONTENT}</answer>"
            f"{{% else %}}{CONTENT}{{% endif %}}",
        )
    },
    "instructions before the header": {
        "template": prompting(
            "<|open|>system\nNow answer in a few words.<|close|>\n<|open|>assistant\n",
            edited(CALL, "").replace("m.tool_calls", "[]").replace("if tools", "if false"),
        )
    },
    "an embedding model, which writes no replies": {
        "eos_token": "</s>",
        "files": {**modules("Pooling"), "1_Pooling/config.json": {"pooling_mode_lasttoken": True}},
    },
    "the date": {"template": edited("{{ bos_token }}", "{{ strftime_now('%d %b %Y') }}")},
    "channels, and another end for the last turn": CHANNELS | {"eos_token": "<|pause|>"},
    "no headers": {"template": BRACKETS, "markers": ("[INST]", "[/INST]"), "eos_token": "</s>"},
    "roles that were learnt as text": {"template": BRACKETS, "markers": (), "eos_token": "</s>"},
    "a turn that ends in the next role": {
        "template": ROLE_TOKENS,
        "markers": ("<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"),
        "eos_token": "<|user|>",
    },
}
TWO_BOS = tiny_tokenizer() | {
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [
            *[{"SpecialToken": {"id": "<s>", "type_id": 0}}] * 2,
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [257], "tokens": ["<s>"]}},
    }
}
# The topic, a piece of the evidence, and the model or just its template.
BROKEN = [
    ("end of turn", "names '</s>' (258)", {"eos_token": "</s>"}),
    ("end of turn", "names nothing", {"eos_token": None}),
    ("end of turn", "names '<|open|>'", {"eos_token": "<|open|>"}),
    ("end of turn", "generation_config.json names '</s>'", {"files": stopping(258)}),
    ("end of turn", "in config.json", {"files": stopping(258, file="config.json")}),
    ("end of turn", "with '<|pause|>'", CHANNELS),
    ("end of turn", "before its answer", CHANNELS | {"files": stopping(CLOSE, PAUSE)}),
    ("end of turn", r"with '\n<|open|>user\n'", edited(END, "{{ '\\n' }}")),
    (
        "end of turn",
        "make up the result",
        {
            "template": edited(END, "{{ '<|pause|>' if m.tool_calls else '<|close|>\\n' }}"),
            "files": stopping(258, CLOSE),
        },
    ),
    ("header", "is missing", edited(GENERATION, "")),
    ("header", "is missing", edited("add_generation_prompt", "add_generation_promt")),
    (
        "header",
        "is missing. After the messages (user, assistant, tool",
        edited("add_generation_prompt", "add_generation_prompt and messages[-1].role == 'user'"),
    ),
    ("header", "differs", prompting("<|open|>assistant")),
    ("header", "differs", prompting("<|open|>assistant\n\n")),
    ("header", "differs", prompting("<|open|>assistant\n ")),
    ("header", "differs", prompting("<|open|>model\n")),
    ("header", "differs", prompting("<|open|>")),
    ("header", "differs", prompting("<|open|>assistant<think>\n")),
    ("header", "differs", prompting("<|open|>assistant\n" * 2)),
    (
        "header",
        "enable_thinking=False",
        edited("assistant\\n'", "' + ('bot' if enable_thinking is false else 'assistant') + '\\n'"),
    ),
    ("markers", "'<|open|>' splits into '<' (60)", {"markers": MARKERS[1:]}),
    ("markers", "'<start_of_turn>'", edited("<|open|>", "<start_of_turn>")),
    ("markers", "'<|open'", edited("<|open|>", "<|open ")),
    ("markers", "'<|tools|>'", edited("{{ tools | tojson }}", "<|tools|>{{ tools | tojson }}")),
    ("markers", "'</tool_call>'", {"markers": (*MARKERS, "<tool_call>")}),
    ("markers", "'[/INST]'", {"template": BRACKETS, "markers": ["[INST]"], "eos_token": "</s>"}),
    ("markers", "'[INST]'", {"template": BRACKETS, "markers": ["<|user|>"], "eos_token": "</s>"}),
    ("BOS", "'<s>' (257), '<s>' (257)", "<s>" + TEMPLATE),
    ("BOS", "'<s>' (257), '<s>' (257)", "{{ bos_token + '\\n' }}" + TEMPLATE),
    ("BOS", "'<s>' (257), '<s>' (257)", edited("{% if tools %}", "{% if tools %}<s>")),
    ("BOS", "'<|open|>' (259), '<|open|>'", {"bos_token": "<|open|>"}),
    ("BOS", "tokenizer doubles", {"files": {"tokenizer.json": TWO_BOS}, "add_bos_token": None}),
    ("calls", "No format reads", edited("{{ c.function.name }}", "tool")),
    ("calls", "No format reads", edited("arguments | tojson", "arguments.values() | join")),
    ("calls", "leaves its arguments out", edited("c.function.arguments | tojson", "{}")),
    ("calls", "leaves its arguments out", edited(CALL, "")),
    ("history", "from 1 to 3 messages", edited("{{ bos_token }}", "{{ messages | length }}")),
    ("history", "47 messages", edited("in messages %}", "in messages[-16:] %}")),
    (
        "history",
        "cannot write a history",
        edited(CONTENT, "{{ m.content[:200 if loop.revindex > 2 else None] }}"),
    ),
    (
        "history",
        "rewritten",
        edited(CONTENT, "{{ m.content.split() | join(' ') if loop.revindex > 2 else m.content }}"),
    ),
    (
        "history",
        "QREPLY",
        edited(
            CONTENT, f"{{{{ m.content | upper if {IS_REPLY} and not loop.last else m.content }}}}"
        ),
    ),
    (
        "history",
        "9 messages",
        edited(CONTENT, "{{ '(old)' if m.role == 'tool' and loop.revindex > 2 else m.content }}"),
    ),
    ("history", "47 messages", "{{ raise_exception('Too long.') if messages[9] }}" + TEMPLATE),
    (
        "history",
        "Qsystem",
        edited(
            CONTENT,
            "{{ messages[0].content if loop.last and messages[0].role == 'system' }}" + CONTENT,
            edited("in messages %}", "in messages if m.role != 'system' %}"),
        ),
    ),
    ("history", "%H:%M", edited("{{ bos_token }}", "{{ strftime_now('%d %b %H:%M') }}")),
]


@pytest.mark.parametrize("design", SOUND)
def test_what_is_by_design_is_no_warning(tmp_path, design):
    assert faults(chat_model(tmp_path, **SOUND[design])) == {}


@pytest.mark.parametrize(("topic", "evidence", "model"), BROKEN, ids=[row[0] for row in BROKEN])
def test_a_broken_model_is_a_problem_with_its_evidence(tmp_path, topic, evidence, model):
    settings = {"template": model} if isinstance(model, str) else model
    found = faults(chat_model(tmp_path, **settings))
    assert found[topic].startswith("problem")
    assert evidence in found[topic]
    assert set(found) <= {topic, "tools"}


def test_a_gguf_is_judged_by_the_end_tokens_that_it_declares(tmp_path):
    template = TEMPLATE.replace("<|open|>", "<note>").replace("<|close|>", "<stop>")
    values = {"tokenizer.chat_template": template}
    assert list(faults(tiny_gguf(tmp_path / "a.gguf", values))) == ["end of turn"]
    assert faults(tiny_gguf(tmp_path / "b.gguf", values, eot_token_id=259)) == {}


def test_another_template_is_checked_as_source_as_a_file_or_by_name(tmp_path):
    broken = edited(GENERATION, "")
    files = {"additional_chat_templates/other.jinja": broken, "t.json": {"chat_template": broken}}
    model = chat_model(tmp_path, files=files)
    for given in (
        broken,
        "other",
        model / "additional_chat_templates/other.jinja",
        model / "t.json",
    ):
        assert list(faults(model, "--chat-template", given)) == ["header"]
    for unusable in ("absent", "{% if"):
        assert findings(model, "--chat-template", unusable)["template"].level == "problem"


@pytest.mark.parametrize("own", [None, "{% if"])
def test_a_sound_template_stands_in_for_a_missing_or_broken_one(tmp_path, own):
    assert faults(chat_model(tmp_path, own), "--chat-template", TEMPLATE) == {}


def test_a_models_text_does_not_drive_the_terminal(tmp_path):
    refusing = (
        "{{ messages[0].content }}{% if messages[1] %}{{ raise_exception(bos_token) }}{% endif %}"
    )
    model = chat_model(tmp_path, refusing, bos_token="\x1b[2J[bold]\nok")
    done = call("doctor", model, *NO_WORKERS)
    assert done.returncode == 1
    assert rb"\x1b[2J[bold]\nok" in done.stdout
    assert b"\x1b" not in done.stdout


@pytest.mark.extended
@pytest.mark.parametrize("name", [*DATA_MODELS, "smollm2", "kimi-k2.6"])
def test_real_models_are_clean(name):
    assert faults(data("makers", name) if name == "kimi-k2.6" else folder(name)) == {}


TOKEN = re.compile(
    r"<[|｜][^<>\s']+>|<[^<>\s']+[|｜]>|\[/?[A-Z][A-Z_]+\]|\[e~\["
    r"|<(?:sop|sep|SPECIAL_\d+|seed:[be]os|\w+_of_turn)>"
)
# A template's EOS is the first of these that it has.
ENDS = (
    *("<|return|>", "<|im_end|>", "<|eot_id|>", "<|END_OF_TURN_TOKEN|>", "<|assistant_end|>"),
    *("<｜end▁of▁sentence｜>", "<|end_of_text|>", "<end_of_turn>", "<turn|>", "<|message_sep|>"),
    *("<seed:eos>", "<SPECIAL_12>", "[e~[", "<sep>", "<|end|>", "<|user|>"),
)
TRUE_FAULTS = {
    # After a result its prompt opens a turn, and its history goes on in the same one.
    "Apertus-8B-Instruct": ["header"],
    # Only a blank line ends its turns.
    "llama-cpp-rwkv-world": ["end of turn"],
}


@pytest.mark.extended
@pytest.mark.parametrize("path", data_files("templates/*.jinja"))
def test_real_templates_have_only_their_true_faults(tmp_path, path):
    template = path.read_text()
    markers = sorted(set(TOKEN.findall(template)))
    eos = next((end for end in ENDS if end in markers), "</s>")
    found = faults(chat_model(tmp_path, template, markers, eos_token=eos))
    assert list(found) == TRUE_FAULTS.get(path.stem, [])
