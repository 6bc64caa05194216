"""The token that ends a template's turn is a stop, whatever the configs name as EOS."""

import pickle
import re

import pytest

from tests.chat.helpers import says
from tests.engines.replay import ReplayEngine
from tests.internals import chat_format
from tests.model.writers import tiny_gguf, tiny_tokenizer, write_folder
from tests.serving import serve
from tests.support import DATA_MODELS, data, load, sweep, template_sweep
from tokenlane import GrammarCompiler, Prompt, Renderer, ReplyStream, Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RUNS_ON = "Hello<|im_end|>\n<|im_start|>user\nMore<|endoftext|>"
QUESTION = [says("user", "Hi")]
MARKER = re.compile(r"<[^<>\s'\"]{2,40}>|\[/?[A-Z_]{3,}\]|\[e~\[|\]~b\]")


def write_model(path, template, markers=("<|im_start|>", "<|im_end|>")):
    """A vocabulary of bytes and markers, whose configs name only `<|endoftext|>`."""
    tokenizer = tiny_tokenizer()
    added = tokenizer["added_tokens"]
    for marker in sorted({*markers, "<|endoftext|>"} - {"<s>", "</s>"}):
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": marker})
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": template}
    return write_folder(path, {"tokenizer.json": tokenizer, "tokenizer_config.json": config})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CHATML)


@pytest.fixture(scope="module")
def tok(files):
    return Tokenizer.load(files)


def reply(tok, prompt, text=RUNS_ON, **options):
    stream = ReplyStream(tok, prompt, **options)
    stream.push(tok.encode(text, add_special_tokens=False))
    stream.finish()
    return stream.message["content"], stream.finish_reason


@pytest.mark.parametrize("reply_format", [None, "hermes"])
def test_reply_stops_at_the_end_of_its_turn(tok, reply_format):
    prompt = Renderer(tok, reply_format=reply_format).render(QUESTION)
    assert reply(tok, prompt) == ("Hello", "stop")
    assert reply(tok, pickle.loads(pickle.dumps(prompt))) == ("Hello", "stop")
    assert reply(tok, Prompt.from_ids(prompt.ids, reply_format=reply_format)) == ("Hello", "stop")
    assert reply(tok, prompt, ignore_eos=True) == ("Hello\nuser\nMore", "length")


def test_callers_template_brings_its_own_end(tok):
    prompt = Renderer(tok).render(QUESTION, chat_template=CHATML.replace("<|im_end|>", "</s>"))
    assert reply(tok, prompt, "Hello</s>More") == ("Hello", "stop")


def test_gguf_stops_at_a_token_that_only_its_template_names(tmp_path):
    template = CHATML.replace("<|im_start|>", "<s>").replace("<|im_end|>", "<stop>")
    tok = Tokenizer.load(tiny_gguf(tmp_path / "m.gguf", {"tokenizer.chat_template": template}))
    assert tok.token_id("<stop>") not in tok.end_ids
    assert reply(tok, Renderer(tok).render(QUESTION), "Hello<stop>More") == ("Hello", "stop")


def test_grammar_may_end_with_it_only_once_complete(tok):
    prompt = Renderer(tok).render(QUESTION)
    matcher = GrammarCompiler(tok).compile(choice=["yes"], reply_format=prompt.reply_format)
    end = tok.token_id("<|im_end|>")

    def allows_end():
        mask = bytearray(64)
        matcher.fill_bitmask(mask)
        return bool(int.from_bytes(mask, "little") >> end & 1), matcher.copy().accept(end)

    assert allows_end() == (False, False)
    assert all(map(matcher.accept, tok.encode("yes")))
    assert allows_end() == (True, True)


def test_extend_and_masks_end_a_turn_where_the_stream_does(tok):
    renderer = Renderer(tok)
    chat = [*QUESTION, says("assistant", "Hello"), says("user", "More")]
    sampled = tok.encode("Hello<|im_end|>")
    extended = renderer.extend(renderer.render(QUESTION), sampled, chat[2:])
    assert extended.ids == renderer.render(chat).ids
    assert reply(tok, extended) == ("Hello", "stop")
    example = renderer.example(chat[:2])
    assert [i for i, on in zip(example.ids, example.mask, strict=True) if on] == sampled


@pytest.fixture(scope="module")
def served(files, tok):
    with (
        ReplayEngine(tok) as engine,
        serve(files, "--engine", "vllm", "--engine-url", engine.url) as server,
    ):
        yield server, engine


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": QUESTION}),
        ("/v1/chat/completions", {"messages": QUESTION, "structured_outputs": {"regex": "H.*o"}}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 99, "model": ""}),
        ("/v1/responses", {"input": "Hi"}),
    ],
)
def test_server_stops_there_and_tells_the_engine(served, tok, path, body):
    server, engine = served
    engine.says(RUNS_ON)
    answer = server.post(path, json=body)
    assert '"Hello"' in answer.text
    assert tok.token_id("<|im_end|>") in engine.bodies[-1]["stop_token_ids"]


def test_render_names_it_and_derender_stops_there(served, tok):
    server, _ = served
    request = {"messages": QUESTION, "stop_token_ids": [7]}
    rendered = server.post("/v1/chat/completions/render", json=request).json()
    assert rendered["sampling_params"]["stop_token_ids"] == [7, tok.token_id("<|im_end|>")]
    choice = {"index": 0, "token_ids": tok.encode(RUNS_ON), "finish_reason": "length"}
    body = {"generate_response": {"request_id": "r", "choices": [choice]}, "chat_request": request}
    [choice] = server.post("/v1/chat/completions/derender", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello", "stop")


# For each template's name, the token of the first row that is a part of it. It is model-labelled.
TURN_ENDS = {
    "Apertus": "<|assistant_end|>",
    "Apriel-1.6": "<|end|>",
    "Apriel-1.5": "<|endoftext|>",
    "Seed": "<seed:eos>",
    "command-r": "<|END_OF_TURN_TOKEN|>",
    "GLM": "<|user|>",
    # What ends its turn also leads from a text to a call.
    "GigaChat": None,
    "MiniMax": "[e~[",
    "istral": "<|endoftext|>",
    "Nemotron-Nano-v2": "<SPECIAL_12>",
    "Hermes": "<|im_end|>",
    "Reka": "<sep>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma-2": "<end_of_turn>",
    "gemma-4": "<turn|>",
    "granite": "<|end_of_text|>",
    "rwkv": None,
    "llama": "<|eot_id|>",
    "functionary": "<|eot_id|>",
    "Phi": "<|end|>",
    "gpt-oss": "<|return|>",
    "Solar": None,
    "": "<|im_end|>",
}


def renderer_with_markers(path, template):
    return Renderer(Tokenizer.load(write_model(path, template, MARKER.findall(template))))


@pytest.mark.parametrize("path", template_sweep())
def test_real_templates_give_the_token_that_ends_their_turns(path, tmp_path):
    expected = next(token for part, token in TURN_ENDS.items() if part in path.stem)
    assert chat_format(renderer_with_markers(tmp_path, path.read_text())).turn_end == expected


@pytest.mark.parametrize("reply_format", [None, "hermes"])
@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("openai-gpt-oss-120b", "<|end|>"),
        ("upstage-Solar-Open-100B", "<|end|>"),
        ("*command-r7b*", "<|END_RESPONSE|>"),
    ],
)
def test_token_inside_a_reply_is_no_stop(tmp_path, name, inside, reply_format):
    [path] = data("templates").glob(f"{name}.jinja")
    # Copies of gpt-oss's template end the last turn as they end the others.
    template = path.read_text().replace("<|return|>", "<|end|>")
    tok = renderer_with_markers(tmp_path, template).tokenizer
    prompt = Renderer(tok, reply_format=reply_format).render(QUESTION)
    assert reply(tok, prompt, f"One{inside}<|start|>")[1] == "length"


@pytest.mark.parametrize("name", sweep(["smollm2", *DATA_MODELS]))
def test_real_models_end_their_turns_with_an_end_id_except_phi_3(name):
    renderer = Renderer(load(name))
    turn_end = chat_format(renderer).turn_end
    if name == "phi-3":
        assert renderer.render(QUESTION).reply_format.ends == ("<|end|>",)
    else:
        assert load(name).token_id(turn_end) in load(name).end_ids
