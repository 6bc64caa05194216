"""The headers that let pages of the allowed origins call the routes."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from tokenlane.api.ignored import CONTENT_HEADER, FIELDS_HEADER, TOOLS_HEADER
from tokenlane.server.settings import HttpSettings


class _Cors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if not self.is_allowed_origin(request_headers["origin"]):
            response.status_code = 403  # As the request itself would get.
        return response


def with_cors(app: ASGIApp, http: HttpSettings) -> ASGIApp:
    if not http.allowed_origins:
        return app
    return _Cors(
        app,
        allow_origins=http.allowed_origins,
        allow_methods=http.allowed_methods,
        allow_headers=http.allowed_headers,
        allow_credentials=http.allow_credentials,
        expose_headers=("x-request-id", "retry-after", FIELDS_HEADER, TOOLS_HEADER, CONTENT_HEADER),
    )
