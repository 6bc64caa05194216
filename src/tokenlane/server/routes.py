"""Every route of the server."""

from tokenlane.server import render, status, tokenize
from tokenlane.server.openapi import with_openapi

ROUTES = with_openapi([*tokenize.ROUTES, *render.ROUTES, *status.ROUTES])
