"""A constraint bound to a vocabulary. Any number of replies share it."""

from surefoot.structured.backends.interface import Backend
from surefoot.structured.compile.pipeline import CompileResult
from surefoot.structured.guard.guard import Guard
from surefoot.structured.json_schema.validator import SchemaValidator
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.tokens.vocabulary import Vocabulary


class CompiledGrammar:
    def __init__(self, blueprint: CompileResult, vocabulary: Vocabulary, backend: Backend) -> None:
        self.backend, self.notes, self.vocabulary = blueprint.backend, blueprint.notes, vocabulary
        self.validator = None if blueprint.document is None else SchemaValidator(*blueprint.document)
        self.outline = blueprint.outline
        self._guard = None if blueprint.shapes is None else Guard(blueprint.shapes, vocabulary)
        self._recognizer = backend.load(blueprint.compiled)

    def matcher(self, options: MatcherOptions) -> Matcher:
        return Matcher(self.vocabulary, self._recognizer(), self._guard, options, self.outline)
