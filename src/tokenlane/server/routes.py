"""Every route of the server."""

from tokenlane.server import completions, derender, page, render, status, tokenize
from tokenlane.server.openapi import with_openapi

ROUTES = with_openapi(
    [
        *tokenize.ROUTES,
        *render.ROUTES,
        *derender.ROUTES,
        *completions.ROUTES,
        *page.ROUTES,
        *status.ROUTES,
    ]
)
