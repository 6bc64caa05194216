"""Every route of the server."""

from tokenlane.server import derender, render, status, tokenize
from tokenlane.server.openapi import with_openapi

ROUTES = with_openapi(
    [*tokenize.ROUTES, *render.ROUTES, *derender.ROUTES, *derender.ROUTES, *status.ROUTES]
)
