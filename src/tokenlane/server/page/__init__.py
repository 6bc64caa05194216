"""The page for looking at tokens: its files in `static/`, and the routes that it calls."""

from tokenlane.server.page import files, routes

ROUTES = [*files.ROUTES, *routes.ROUTES]
