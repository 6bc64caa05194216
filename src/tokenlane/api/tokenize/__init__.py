"""The routes between text and ids, in the shapes of vLLM, SGLang, llama.cpp and TEI."""
