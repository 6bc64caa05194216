"""The tools that a whole sampled reply calls."""

from tokenlane.prompt import Prompt
from tokenlane.reply.events import Transcript
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.reply.stream import Stops
from tokenlane.tokenizer.core import Core


def called_names(core: Core, prompt: Prompt, sampled: list[int]) -> set[str]:
    # The caller may have sampled with any stops, so nothing ends the reply early here.
    stops = Stops(min_tokens=len(sampled))
    rules = ReplyRules(parse_tools=True, json_list=True)
    reader = ReplyReader(core, prompt, stops, rules)
    transcript = Transcript(reader.read(sampled) + reader.end("stop"))
    return {call.block.name for call in transcript.calls}
