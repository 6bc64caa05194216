"""The page's own files. They hold nothing of the model, so they need no API key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response

from tokenlane.api.errors import HttpError
from tokenlane.api.route import Call, Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    # After an upgrade, a browser must not mix old files with new ones.
    "cache-control": "no-cache",
}


async def page(call: Call, _: None) -> Response:
    """A page that shows the tokens of a text, a request or a reply."""
    return _response("page.html")


async def page_file(call: Call, _: None) -> Response:
    """A script or the style sheet of the page."""
    return _response(call.path_tail)


def _response(name: str) -> Response:
    if name not in _contents():
        raise HttpError(404, "The page has no such file.")
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response(_contents()[name], media_type=media_type, headers=_HEADERS)


@cache
def _contents() -> dict[str, bytes]:
    found = files(__package__).joinpath("static").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.endswith((*_MEDIA_TYPES,))}


ROUTES = [
    Route("GET", "/", page, public=True, media_types=("text/html",)),
    # A browser names the page's origin when it asks for a script, and has no key to send yet.
    Route(
        "GET",
        "/static/{name}",
        page_file,
        public=True,
        any_origin=True,
        media_types=(*_MEDIA_TYPES.values(),),
    ),
]
