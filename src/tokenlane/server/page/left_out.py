"""All of a pasted request that its prompt lacks, in sentences."""

from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from tokenlane.api.ignored import CONTENT_HEADER, FIELDS_HEADER, TOOLS_HEADER
from tokenlane.api.reading import MAX_NAMES
from tokenlane.api.route import Call
from tokenlane.chat.messages.conversation import conversation_of
from tokenlane.prompt import Prompt
from tokenlane.server.page.pasted import Reading
from tokenlane.tools import tool_name

_HEADINGS = {
    TOOLS_HEADER: "Tools that are left out",
    CONTENT_HEADER: "Content that the model does not get as it was sent",
    FIELDS_HEADER: "Fields that are ignored",
}
# A header has a bound, which one of this length may have met.
_FULL_HEADER_CHARS = 1000


def named_in_headers(call: Call) -> Iterator[str]:
    """What the protocol's own route would tell its client."""
    headers = dict(call.reply_headers)
    for header, heading in _HEADINGS.items():
        if value := headers.get(header.encode(), b"").decode():
            names = [unquote(name) for name in value.split(", ")]
            if len(names) >= MAX_NAMES or len(value) >= _FULL_HEADER_CHARS:
                names.append("and perhaps more")
            yield _listed(heading, names)


def missing_from(prompt: Prompt, reading: Reading) -> Iterator[str]:
    """What a request loses by its own options, of which no header tells."""
    request = reading.request
    if prompt.dropped:
        yield _listed("Messages that are dropped to fit", (str(at + 1) for at in prompt.dropped))
    if request.fit.truncate is not None:
        yield "A longer prompt is cut to this request's truncate_prompt_tokens."
    elif conversation := conversation_of(prompt):
        listed = {tool_name(tool) for tool in conversation.tools or ()}
        # A message may define a tool that the template does not list.
        unlisted = [name for name in reading.tool_names if name not in listed]
        if hidden := [name for name in unlisted if f'"name": "{name}"' not in prompt.text]:
            yield _listed("Tools that the model is not shown here", hidden)
    if request.for_other_servers:
        yield _listed("Fields that only other servers honour", request.for_other_servers)


def _listed(heading: str, names: Iterable[str]) -> str:
    return f"{heading}: {', '.join(names)}."
