"""An LLM inference engine for speculative decoding and structured output.

The names here and the `surefoot` command are the public interface. Submodules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from surefoot.engine.outputs import CompletionOutput, FieldReport, Logprob, RequestOutput, ToolCall
from surefoot.errors import GenerationError, GrammarError, ModelError, OptionError, PromptError, SurefootError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.notes import SchemaNote
from surefoot.structured.quotes.annotation import Quote

if TYPE_CHECKING:
    from surefoot.engine.async_llm import AsyncLLM
    from surefoot.engine.extract.extractor import Extraction
    from surefoot.engine.llm import LLM
    from surefoot.sampling.processors import LogitsProcessor, Prefixes, TransformersProcessor
    from surefoot.structured.grammar import Grammar, compile_grammar
    from surefoot.structured.params import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Extraction",
    "FieldReport",
    "GenerationError",
    "Grammar",
    "GrammarError",
    "LogitsProcessor",
    "Logprob",
    "ModelError",
    "OptionError",
    "Prefixes",
    "PromptError",
    "Quote",
    "RequestOutput",
    "SamplingParams",
    "SchemaNote",
    "StructuredOutputsParams",
    "SurefootError",
    "ToolCall",
    "TransformersProcessor",
    "compile_grammar",
]

# Each of these is imported from its module on first use, so that `surefoot --help` does not wait for torch.
_LAZY_EXPORTS = {
    "LLM": "surefoot.engine.llm",
    "AsyncLLM": "surefoot.engine.async_llm",
    "Extraction": "surefoot.engine.extract.extractor",
    "LogitsProcessor": "surefoot.sampling.processors",
    "Prefixes": "surefoot.sampling.processors",
    "TransformersProcessor": "surefoot.sampling.processors",
    "Grammar": "surefoot.structured.grammar",
    "compile_grammar": "surefoot.structured.grammar",
    "StructuredOutputsParams": "surefoot.structured.params",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
