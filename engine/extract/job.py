"""The job of `surefoot extract`: a row of id, value, fields and error for each text."""

import contextlib
import dataclasses
import gc
import json
from collections.abc import Generator, Iterable, Iterator
from itertools import tee
from typing import Any

from surefoot.engine.config import EngineConfig
from surefoot.engine.extract.accuracy import Accuracy
from surefoot.engine.extract.documents import Documents
from surefoot.engine.extract.extractor import Extraction, Extractor
from surefoot.engine.extract.remote import RemoteModel
from surefoot.engine.jobs.identity import model_identity, options_identity
from surefoot.engine.jobs.input_file import InputFile
from surefoot.engine.jobs.runner import Job, Json, Row, run_on_new_loop
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import one_line
from surefoot.structured.grammar import compile_grammar


@dataclasses.dataclass
class ExtractionJob(Job):
    """Extracts with a model that it loads, or with `remote` if that is given."""

    source: InputFile
    documents: Documents
    extractor: Extractor
    model: str
    config: EngineConfig
    remote: RemoteModel | None
    accuracy: Accuracy = dataclasses.field(default_factory=Accuracy)

    command = "extract"
    id_key = "id"

    def settings(self) -> Json:
        return {
            "model": model_identity(self.model),
            "schema": json.dumps(json.loads(self.extractor.schema_text)),  # as text, since the keys' order counts
            "instructions": self.extractor.instructions,
            "min_confidence": self.extractor.min_confidence,
            **options_identity(self.config, self.extractor.params),
        }

    def read_rows(self) -> Iterator[Row]:
        return iter(self.documents)

    def run(self, rows: Iterator[Row]) -> Generator[Json]:
        # With no model, so that a bad schema is reported without waiting for one to load.
        compile_grammar(self.extractor.constraint, max_compile_seconds=self.config.max_compile_seconds)
        to_extract, to_write = tee(rows)
        texts = ("" if row.problem else row.content for row in to_extract)
        with contextlib.closing(self._extract(texts)) as extractions:
            for extraction in extractions:
                yield self._result(next(to_write), extraction)

    def error_of(self, result: Json) -> str | None:
        return result.get("error")

    def observe(self, row: Row, result: Json) -> None:
        self.accuracy.add(row.expected, result)

    def _extract(self, texts: Iterable[str]) -> Generator[Extraction[Any]]:
        if self.remote is not None:
            yield from run_on_new_loop(self.remote.extract(self.extractor, texts))
            return
        with collector_paused():
            from surefoot.engine.llm import LLM  # imported late, so that a bad file is reported before torch loads

            llm = LLM(self.model, **{name: getattr(self.config, name) for name in self.config.model_fields_set})
            gc.freeze()
        extractor = self.extractor
        schema: Any = extractor.adapter or extractor.schema_text
        with llm:
            yield from llm.extract(
                texts,
                schema,
                extractor.params,
                instructions=extractor.instructions,
                min_confidence=extractor.min_confidence,
                in_order=True,
            )

    def _result(self, row: Row, extraction: Extraction[Any]) -> Json:
        if extraction.error is not None:
            return _failure(row, row.problem or str(extraction.error))
        adapter = self.extractor.adapter
        value = extraction.value
        try:
            if adapter is not None:
                value = adapter.dump_python(value, mode="json", by_alias=True)
            json.dumps(value, allow_nan=False)  # a number such as 1e999 has become infinity
        except ValueError as error:
            return _failure(row, f"the value cannot be written as JSON ({one_line(error)}); narrow its type")
        fields = {pointer: vars(report) for pointer, report in extraction.fields.items()}
        return {"id": row.id, "value": value, "fields": fields, "error": None}


def _failure(row: Row, message: str) -> Json:
    return {"id": row.id, "value": None, "fields": {}, "error": message}
