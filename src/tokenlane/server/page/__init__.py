"""The page for looking at tokens: its files in `static/`, and the routes that it calls."""

from tokenlane.server.page import files, routes
from tokenlane.server.page.routes import episode_route

__all__ = ["ROUTES", "episode_route"]

ROUTES = [*files.ROUTES, *routes.ROUTES]
