"""Real turns, written by real templates, and read back."""

import functools
import json
import re
from os.path import commonprefix

from tests import internals
from tests.reply.replies import encode, random_chunks, run
from tests.support import conversations, load
from tokenlane import InvalidInput, Prompt, Renderer, ReplyStream

OWN_TOKENIZERS = {
    "GLM-4.6": "glm-4.6",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3",
    "meetkai-functionary-medium-v3.1": "llama-3.1",
    "meetkai-functionary-medium-v3.2": "llama-3.1",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3.1",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3.1",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3.1",
    "microsoft-Phi-3.5-mini-instruct": "phi-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "openai-gpt-oss-120b": "gpt-oss",
}
PROBE = "@@@"


def tokenizer_for(template):
    return load(OWN_TOKENIZERS.get(template.stem, "qwen3"))


@functools.cache
def turns():
    """Each assistant turn, after the messages since the last of the user's."""
    found = []
    for chat in conversations("bfcl") + conversations("tau-bench-airline"):
        asked = 0
        for at, message in enumerate(chat["messages"]):
            asked = at if message["role"] == "user" else asked
            if message["role"] == "assistant":
                turn = message | {"content": (message["content"] or "").strip()}
                found.append((chat["messages"][asked:at], turn, chat["tools"]))
    return found


def round_trip(renderer, history, turn, tools):
    """Assert that all that the template wrote of a turn comes back, and name those parts."""
    traits = internals.chat_format(renderer).traits
    # What the template cannot write as one turn is rendered as several, which no reply spans.
    if turn.get("tool_calls") and not traits.parallel_calls:
        turn = turn | {"tool_calls": turn["tool_calls"][:1]}
    if turn.get("tool_calls") and not (traits.calls_beside_text and traits.text_beside_calls):
        turn = turn | {"content": ""}
    if traits.text_after_results:  # Such text would be written inside this turn.
        history = [m | {"content": ""} if m.get("tool_calls") else m for m in history]
    if not turn["content"] or not turn.get("tool_calls"):
        # The data has no reasoning, so real text from beside the turn takes its place.
        turn = turn | {"reasoning": f"Asked: {history[0]['content'].strip()}"}
    try:
        prompt, text = written(renderer, history, turn, tools)
    except InvalidInput:
        has_calls = any(message.get("tool_calls") for message in [*history, turn])
        if has_calls and not (traits.tool_calls and traits.tool_results):
            return set()
        raise
    calls = [call["function"] for call in turn.get("tool_calls") or ()]
    reasoning = turn.get("reasoning", "")
    if calls and text.startswith(f"<|channel|>analysis<|message|>{turn['content']}<|end|>"):
        reasoning = turn["content"]  # gpt-oss writes the content beside a call as reasoning.
    rest = text.replace(reasoning, "", 1)
    expected = (
        turn["content"] if turn["content"] in rest else "",
        reasoning if reasoning in text else "",
        [
            (call["name"], json.loads(call["arguments"]))
            for at, call in enumerate(calls)
            if rest.count(call["name"]) > [c["name"] for c in calls[:at]].count(call["name"])
        ],
    )
    tok = renderer.tokenizer
    ids = [*encode(tok, text), min(tok.end_ids)]
    for chunks in ([ids], ids, random_chunks(ids, seed=len(ids))):
        stream = ReplyStream(tok, prompt)
        content, thought, found = run(stream, chunks, "length")
        assert (content, thought, [(n, json.loads(a)) for n, a in found]) == expected, text
        assert stream.finish_reason == ("tool_calls" if found else "stop")
    return {
        part
        for part, value in zip(("content", "reasoning", "calls"), expected, strict=True)
        if value
    }


def written(renderer, history, turn, tools):
    """The prompt, and the text that a model writes after it, up to its end of turn."""
    tok, offered = renderer.tokenizer, tools
    # Some templates need a BOS, which Qwen3 has not.
    render = functools.partial(renderer.render, template_kwargs={"bos_token": ""})
    form = internals.chat_format(renderer).reply_format
    if form and any("<TOOLCALL>" in marker for marker in form.markers):
        # Otherwise Nemotron 2 writes a last turn as reasoning that is still open.
        history = [{"role": "system", "content": "/no_think"}, *history]
    try:
        prompt = render(history, tools=tools)
    except InvalidInput:  # The template leaves the tools to a system message.
        prompt = render(history, tools=(offered := None))
    whole, probe = (
        render([*history, last], tools=offered, add_generation_prompt=False).text
        for last in (turn, {"role": "assistant", "content": PROBE})
    )
    start = turn_start(prompt.text, whole, probe, form)
    text, ids = whole[start:], prompt.ids
    opener, closer = (form and form.reasoning_markers) or ("", "")
    # Apriel's prompt opens reasoning with words that it leaves out of a finished turn.
    if prompt.text != whole[:start] and not (
        closer in text and prompt.text[start:] == f"{opener}\n"
    ):
        ids = encode(tok, whole[:start])
    prompt = Prompt.from_ids(ids, tools=tools if form and form.calls else None, reply_format=form)
    return prompt, without_ending(tok, text, probe.rpartition(PROBE)[2], form)


def turn_start(prompt, whole, probe, form):
    """Many templates write a finished turn, or what came before it, otherwise than a prompt."""
    if whole.startswith(prompt):
        # A space between "Assistant:" and the text is the template's, and so left to the prompt.
        return len(prompt) + probe.startswith(f"{prompt} {PROBE}")
    shared = re.sub(r"<[^<>]*\Z", "", commonprefix([prompt, whole]))  # noqa: RUF071
    header = next((start for start in form.turn_starts if prompt.endswith(start)), None)
    if header and len(shared) <= len(prompt) - len(header):
        at = commonprefix([whole, probe]).rfind(header, len(shared))  # noqa: RUF071
        return at + len(header) if at >= 0 else len(probe.rpartition(PROBE)[0])
    return max(map(shared.rfind, ">\n")) + 1


def without_ending(tok, text, ending, form):
    """With a borrowed tokenizer, the template's end of turn is no end id."""
    if not tok.end_ids.isdisjoint(encode(tok, ending)[:1]):
        return text
    text = text.removesuffix(ending)
    for tag in (
        {*re.findall("<.*?>", ending), *form.ends} - {*form.ignore, *form.markers} if form else ()
    ):
        text = re.split(f"\n?{re.escape(tag)}", text)[0]
    return text


def renderer_for(template, tok):
    return Renderer(tok, chat_template=template.read_text())
