"""What `make.py` asked of a release, and the tests ask again. It uses only public names."""

import json
import shutil
from pathlib import Path

import tokenlane
from tests.reply.replies import TOOLS

HERE = Path(__file__).parent
# The folder of each release, oldest first.
RELEASES = ["37c3bcb", "5f5dd08"]
MODEL = HERE / "model"
# A lazy tokenizer's pickle holds its path, so that path starts at the root of the repository.
RELATIVE_MODEL = "tests/released/model"
CHAT = [{"role": "user", "content": "Hi 🦉"}]
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
ROUTES = {
    "chat": ("/v1/chat/completions/derender", "chat_request"),
    "text": ("/v1/completions/derender", "completion_request"),
}
RESPONSE_TEMPLATE = {
    "start_anchor": "<s>assistant\n",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {
            "open": "<use>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}


def values():
    """A value of each public type that can be pickled."""
    tokenizer = tokenlane.Tokenizer.load(RELATIVE_MODEL)
    own_format = tokenlane.ReplyFormat(
        "own",
        reasoning="<plan>{text}</plan>",
        calls='<use tool="{name}">{pairs}</use>',
        pairs="<set {key}>{value}</set>",
    )
    renderer = tokenlane.Renderer(tokenizer, chat_template="hermes", cache_bytes=4096)
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}]
    long_chat = [*CHAT, {"role": "assistant", "content": "Hello " * 20}, *CHAT]
    bad_words = tokenlane.BadWords(tokenizer, ["owl", "é"])
    answered = [*image, {"role": "assistant", "content": "Ok"}]
    return {
        "tokenizer": tokenizer,
        "lazy_tokenizer": tokenlane.Tokenizer.load(RELATIVE_MODEL, lazy=True),
        "renderer": tokenlane.Renderer(
            tokenlane.Tokenizer.load(RELATIVE_MODEL, lazy=True),
            chat_template="{{ messages[0].content }}!",
            reply_format=own_format,
            cache_bytes=4096,
        ),
        "prompt": renderer.render(CHAT, tools=TOOLS, cache_salt="a", template_kwargs={"b": 1}),
        "prompt_with_image": renderer.render(image),
        "prompt_shortened": renderer.render(
            long_chat, max_prompt_tokens=60, overflow="drop_oldest"
        ),
        "prompt_from_ids": tokenlane.Prompt.from_ids([1, 2], tools=TOOLS, reply_format=own_format),
        "prompt_extended": renderer.extend(renderer.render(CHAT), [*b"Ok", 257], CHAT),
        "example": renderer.example(answered),
        "ids": renderer.render(CHAT).ids,
        "reply_format": own_format,
        "bad_words": bad_words,
        "sampling": tokenlane.Sampling(
            max_tokens=9, stop_ids=frozenset({257}), logit_bias={1: -2.0}, bad_words=bad_words
        ),
        "step": tokenlane.Step([1], [[(1, -0.5), (2, -0.25)]], "length"),
        "model_report": tokenlane.inspect_model(RELATIVE_MODEL),
        "errors": [
            tokenlane.TokenlaneError("a"),
            tokenlane.InvalidInput("b", param="tools"),
            tokenlane.LoadError("c"),
            tokenlane.PoolError("d"),
            tokenlane.EngineError("e"),
        ],
        "refusals": [
            raised(renderer.render, long_chat, max_prompt_tokens=5),
            raised(renderer.render, CHAT, chat_template="{{ 'a' * 10**10 }}"),
            raised(tokenlane.GrammarCompiler(tokenizer).compile, json_schema={"not": {"const": 1}}),
        ],
    }


def raised(function, *args, **options):
    """A real refusal is often of a class that only derives from a public one."""
    try:
        function(*args, **options)
    except tokenlane.InvalidInput as error:
        return error
    raise AssertionError("It was not refused.")


def declaring_model(folder):
    """A copy of the model that declares a reply format of its own."""
    shutil.copytree(MODEL, folder, dirs_exist_ok=True)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"response_template": RESPONSE_TEMPLATE}
    path.write_text(json.dumps(config))
    return folder


def derender(server, route, request, ids_by_choice, state):
    """Send the next chunk of a stream."""
    path, field = ROUTES[route]
    chunk = {"choices": [{"index": at, "token_ids": ids} for at, ids in ids_by_choice.items()]}
    body = {"stream": True, "generate_chunk": chunk, "stream_state": state, field: request}
    response = server.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def said(choice):
    """What a chunk's choice adds to the reply, as a delta with its finish reason."""
    delta = choice.get("delta") or {"content": choice["text"]}
    delta = delta | {"role": None, "finish_reason": choice["finish_reason"]}
    return {name: value for name, value in delta.items() if value}
