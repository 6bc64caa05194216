"""A generation loop of your own: render, generate with transformers, mask, stream.

Run it with: python examples/own_loop.py [MODEL]
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tokenlane import GrammarCompiler, Renderer, ReplyStream, Tokenizer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Answer in JSON."
SCHEMA = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 20}},
    "required": ["capital"],
    "additionalProperties": False,
}
MAX_TOKENS = 512

# Made once. Any number of requests and threads can share them.
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tokenizer = Tokenizer.load(MODEL)
renderer, grammars = Renderer(tokenizer), GrammarCompiler(tokenizer)

# Made for each request.
prompt = renderer.render([{"role": "user", "content": QUESTION}])
reply = ReplyStream(tokenizer, prompt)
matcher = grammars.compile(
    json_schema=SCHEMA, reply_format=prompt.reply_format, in_reasoning=reply.in_reasoning
)


def masked(logits):
    bitmask = np.empty((len(logits) + 7) // 8, np.uint8)
    matcher.fill_bitmask(bitmask)
    allowed = np.unpackbits(bitmask, count=len(logits), bitorder="little")
    return logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)


def show(deltas):
    for delta in deltas:
        print(delta.get("content", ""), end="", flush=True)


new_ids, cache = prompt.ids, None
while not reply.finish_reason and reply.token_count < MAX_TOKENS:
    with torch.inference_mode():
        output = model(torch.tensor([new_ids]), past_key_values=cache, use_cache=True)
    token_id = int(masked(output.logits[0, -1]).argmax())
    matcher.accept(token_id)
    show(reply.push(token_id))
    new_ids, cache = [token_id], output.past_key_values
show(reply.finish())
print(f"\nfinish_reason: {reply.finish_reason}")
