"""The engine: `LLM` and `AsyncLLM`, and everything from a request to its output. See docs/architecture.md."""
