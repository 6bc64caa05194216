"""OpenAI's Chat Completions and Completions, with vLLM's additions and its derender routes."""
