"""OpenAI's Chat Completions and Completions, with vLLM's additions."""
