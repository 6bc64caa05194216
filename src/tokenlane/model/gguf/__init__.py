"""GGUF files. Only their metadata is read, and the ids are those that llama.cpp gives."""
