# docker build -t tokenlane .
# docker run -p 8000:8000 -e TOKENLANE_API_KEY tokenlane MODEL --engine vllm --engine-url http://ENGINE:8000
FROM python:3.13-slim

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python3 -m venv venv && venv/bin/pip install --no-cache-dir .

# A model's files are downloaded here. Mount a volume on it to keep them.
RUN install -d -m 1777 /app/models
ENV HF_HOME=/app/models

# On this address the server needs a key, or --allow-unauthenticated.
ENV TOKENLANE_HOST=0.0.0.0

USER 10001
EXPOSE 8000
ENTRYPOINT ["/app/venv/bin/tokenlane", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
