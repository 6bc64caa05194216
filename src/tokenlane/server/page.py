"""The page for looking at tokens, and the route that it calls."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from msgspec import Struct
from starlette.responses import HTMLResponse, Response

from tokenlane.pool.pool import run
from tokenlane.prompt import count_ids
from tokenlane.server.api.vllm.tokenize import TokenizeRequest, tokenized
from tokenlane.server.routing import Call, Route
from tokenlane.service.viewing import TokenView, view_tokens

# A browser crawls with many more elements than this.
MAX_SHOWN = 20_000


class TokensResponse(Struct):
    """`tokens` holds at most the first 20,000, and `count` is of all."""

    model: str
    count: int
    max_model_len: int | None
    tokens: list[TokenView]


async def page(call: Call, _: None) -> Response:
    """A page that shows the tokens of a text or a chat."""
    html, policy = _page()
    return HTMLResponse(html, headers={"content-security-policy": policy})


async def tokens(call: Call, request: TokenizeRequest) -> TokensResponse:
    """As `/tokenize`, with each token's text and bytes. A list of prompts is shown end to end."""
    prompts = [result.prompt for result in await tokenized(call, request)]
    ids: list[int] = []
    for prompt in prompts:
        ids += prompt.ids[: MAX_SHOWN - len(ids)]
    model = call.model
    views = await run(model.pool, view_tokens, ids, chars=64 * len(ids))
    count = sum(map(count_ids, prompts))
    return TokensResponse(model.name, count, model.facts.context, views)


@cache
def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script and style run."""
    html = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, body in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(body.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy


ROUTES = [
    Route("GET", "/", page, public=True, media_types=("text/html",)),
    Route("POST", "/tokens", tokens, TokenizeRequest, TokensResponse),
]
