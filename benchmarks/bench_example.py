"""Training examples: against a render with no cache, and against transformers with its mask."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_render import TURN, growing_chat
from benchmarks.harness import Row, in_env, median_ms_by_turns, median_seconds
from benchmarks.workloads import Chat, agent_turns, short_chats
from tokenlane import Renderer, Tokenizer

_REPLY = {"role": "assistant", "content": "That is all that there is to say about it."}
# transformers gives a mask only for a template that marks what the assistant writes.
_MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chats(work: str) -> list[Chat]:
    if work == "short":
        prompts = short_chats(1000, 0)
    elif work == "agent":
        prompts = agent_turns(0)[::4]
    else:
        prompts = list(growing_chat(int(work), int(work) + 8, TURN))
    return [chat | {"messages": [*chat["messages"], _REPLY]} for chat in prompts]


def ours(model: str, work: str, template: str | None = None) -> dict[str, float]:
    renderer = Renderer(Tokenizer.load(model), chat_template=template, cache_bytes=0)

    def render(chat: Chat) -> list[int]:
        return renderer.render(**chat, add_generation_prompt=False).ids

    calls = {"render": render, "example": lambda chat: renderer.example(**chat)}
    return median_ms_by_turns(calls, chats(work))


def split(model: str, work: str) -> dict[str, float]:
    """These turns have no reasoning, so a template that keeps its history gives one example."""
    renderer = Renderer(Tokenizer.load(model))
    calls = {
        "example": lambda chat: renderer.example(**chat),
        "examples": lambda chat: renderer.examples(**chat),
    }
    return median_ms_by_turns(calls, chats(work))


def with_transformers(model: str, work: str) -> float:
    from transformers import AutoTokenizer

    apply = AutoTokenizer.from_pretrained(model).apply_chat_template
    options = {"chat_template": _MARKED, "return_assistant_tokens_mask": True}
    return 1e3 * median_seconds(lambda chat: apply(chat["messages"], **options), chats(work))


def run(model: Path) -> Iterator[Row]:
    names = {"short": "A short chat", "agent": "An agent's chat", "100": "100 turns"}
    if not chats("agent"):
        del names["agent"]
    times = {work: in_env("light", ours, model, work) for work in names}
    for work, name in names.items():
        time = times[work]
        yield Row(name, time["example"], "`render`, no cache", time["render"], "ms")
    larger = in_env("light", ours, model, "1000")["example"]
    yield Row("1,000 turns", larger, "100 turns", times["100"]["example"], "ms")
    for work in ("100", "1000"):
        time = in_env("light", split, model, work)
        name = f"`examples`, {int(work):,} turns"
        yield Row(name, time["examples"], "`example`", time["example"], "ms")
    for work in ("short", "100"):
        marked = in_env("light", ours, model, work, _MARKED)["example"]
        theirs = in_env("beside", with_transformers, model, work)
        yield Row(names[work], marked, "transformers with its mask", theirs, "ms")
