"""HTTP in and out: routes, wire types, limits and metrics. It decides nothing about a request."""
