"""Every route of the server."""

from tokenlane.server import models, page, status
from tokenlane.server.api import any_tokenize, llama_cpp, retrieval, sglang, tei
from tokenlane.server.api.messages import routes as messages
from tokenlane.server.api.openai import routes as openai
from tokenlane.server.api.responses import routes as responses
from tokenlane.server.api.vllm import derender, render, tokenize

ROUTES = [
    *any_tokenize.ROUTES,
    *tokenize.ROUTES,
    *sglang.ROUTES,
    *llama_cpp.ROUTES,
    *tei.ROUTES,
    *render.ROUTES,
    *derender.ROUTES,
    *openai.ROUTES,
    *responses.ROUTES,
    *messages.ROUTES,
    *retrieval.ROUTES,
    *page.ROUTES,
    *models.ROUTES,
    *status.ROUTES,
]
