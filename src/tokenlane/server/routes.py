"""Every route of the server."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from tokenlane.api import episodes, models, retrieval
from tokenlane.api.completions import derender
from tokenlane.api.completions import routes as completions
from tokenlane.api.messages import routes as messages
from tokenlane.api.responses import routes as responses
from tokenlane.api.route import Call, Route
from tokenlane.api.tokenize import routes as any_tokenize
from tokenlane.api.tokenize import tei
from tokenlane.api.tokenize import vllm as tokenize
from tokenlane.server import page, status
from tokenlane.server.metrics import Metrics
from tokenlane.server.openapi import with_openapi
from tokenlane.server.settings import HttpSettings

_ROUTES = [
    *any_tokenize.ROUTES,
    *tokenize.ROUTES,
    *tei.ROUTES,
    *derender.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *messages.ROUTES,
    *retrieval.ROUTES,
    *page.ROUTES,
    *models.ROUTES,
    *status.ROUTES,
]


def all_routes(counters: Metrics, http: HttpSettings) -> list[Route]:
    async def metrics(call: Call, _: None) -> Response:
        """Counters and gauges in Prometheus's text format."""
        return Response(await counters.text(), media_type=CONTENT_TYPE_LATEST)

    scrape = Route("GET", "/metrics", metrics, public=True, media_types=("text/plain",))
    of_episodes = episodes.episode_routes(_ROUTES, http.api_server_count)
    to_view = page.episode_route(http.api_server_count)
    return with_openapi([*_ROUTES, *of_episodes, to_view, scrape], http.root_path)
