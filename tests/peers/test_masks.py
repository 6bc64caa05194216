"""Our masks against those of `renderers`, and transformers' on TRL's training templates."""

import functools
import importlib.util
import json
import re
from itertools import groupby
from pathlib import Path

import pytest

from tests.chat.helpers import TOOL, renderer
from tests.chat.test_examples import drawn_chat
from tests.support import conversations, folder
from tokenlane import Renderer, Tokenizer

pytestmark = pytest.mark.peers
TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*_training.jinja")) if TRL else []
# These cannot be compared. Their tags do not stand where a turn parts from the generation prompt
# and where it ends, or they write an assistant's string otherwise than its list of parts.
UNLIKE = re.compile(
    r"gemma4_(v\d+_)?training|nemotron_3|phi3|phi4_mini|qwen3_5_nothink|laguna_(v2_)?training"
    r"|idefics|smolvlm_training|llava|lfm2_(v3_)?training|deepseekv4"
)
# The tokens that end a turn in these families, whose own tokenizers are not at hand.
ENDS = ["<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"]


def as_transformers_takes(messages):
    chat = json.loads(json.dumps(messages))
    for message in chat:
        message["content"] = message["content"] or ""
        if reasoning := message.get("reasoning"):
            message["reasoning_content"] = message["thinking"] = reasoning
        for call in message.get("tool_calls") or ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return chat


def chats():
    yield from ((drawn_chat(seed, True), [TOOL]) for seed in range(10))
    for chat in conversations("tau-bench-airline")[:10]:
        last = max(at for at, m in enumerate(chat["messages"]) if m["role"] == "assistant")
        yield chat["messages"][: last + 1], chat["tools"]


@pytest.mark.parametrize(("model", "name"), [("qwen3", "Qwen3"), ("glm-4.6", "GLM45")])
def test_ids_and_masks_equal_those_of_renderers(model, name):
    renderers = pytest.importorskip("renderers")
    from transformers import AutoTokenizer

    peer = getattr(renderers, f"{name}Renderer")(AutoTokenizer.from_pretrained(folder(model)))
    for messages, tools in chats():
        chat = as_transformers_takes(messages)
        ours = renderer(model).example(chat, tools)
        theirs = renderers.build_training_sample(peer, chat, tools=tools, ensure_final_stop=True)
        ids, mask = theirs.token_ids, theirs.loss_mask
        if model == "glm-4.6":
            # It ends with EOS, and omits a newline that the generation prompt does not write.
            header = renderer(model).tokenizer.token_id("<|assistant|>")
            ids[-1] = ours.ids[-1]
            mask = [is_in or ids[at - 1] == header for at, is_in in enumerate(mask)]
        assert (ours.ids, ours.mask) == (ids, mask)


@functools.cache
def tokenizers(tmp):
    """SmolLM2 with a token for each of the templates' markers, in both libraries."""
    from transformers import AutoTokenizer

    marker = r"<[|｜][^<>\s'\"]+>|<\w+_turn>|<turn\|>|</?think>"
    markers = {found for path in TEMPLATES for found in re.findall(marker, path.read_text())}
    theirs = AutoTokenizer.from_pretrained(folder("smollm2"))
    theirs.add_tokens(sorted(markers))
    theirs.save_pretrained(tmp)
    end_ids = theirs.convert_tokens_to_ids([theirs.eos_token, *ENDS])
    (tmp / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    return Tokenizer.load(tmp), theirs


@pytest.mark.parametrize(
    "path", [path for path in TEMPLATES if not UNLIKE.match(path.stem)], ids=lambda path: path.stem
)
def test_masked_texts_equal_those_of_transformers(path, tmp_path_factory):
    """TRL's tags also take in the whitespace after a turn's end, which no model samples."""
    tok, peer = tokenizers(tmp_path_factory.getbasetemp() / "trl")
    source = path.read_text()
    chosen = Renderer(tok, chat_template=source)

    def texts(ids, mask):
        groups = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        return [peer.decode([i for i, _ in ids]).strip() for is_in, ids in groups if is_in]

    for seed in range(4):
        chat = as_transformers_takes(drawn_chat(seed, has_tools=False))
        chat = [message for message in chat if message["role"] != "system"]
        ours = chosen.example(chat)
        theirs = peer.apply_chat_template(
            chat, chat_template=source, return_assistant_tokens_mask=True
        )
        assert texts(ours.ids, ours.mask) == texts(theirs["input_ids"], theirs["assistant_masks"])
