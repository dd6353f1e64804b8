"""The `surefoot` command, with a model that tests can steer through `cache_salt`.

"say:TEXT" makes it write TEXT and stop, as far as the grammar lets it. "slow" slows each step, "nan" spoils the
request's logits after three tokens, "die" breaks the engine there, and "hang:FILE" holds a step there until
the file exists.
"""

import sys
import time
from pathlib import Path

from surefoot.engine.cli.main import main
from surefoot.engine.core import output_processor
from surefoot.engine.inputs.processor import InputProcessor
from tests.helpers import tiny

process = InputProcessor.process
append_outputs = output_processor.append_outputs


def spoil(logits, prefixes):
    return logits.masked_fill((prefixes.output_lengths >= 3)[:, None], float("nan"))


def steered_process(processor, prompt, params):
    salt = params.cache_salt or ""
    if salt.startswith("say:"):
        script = [*processor.tokenizer.encode(salt.removeprefix("say:"), add_special_tokens=False), tiny.EOS]
        params = params.model_copy(update={"logits_processors": [tiny.following(script)]})
    elif salt == "nan":
        params = params.model_copy(update={"logits_processors": [spoil]})
    return process(processor, prompt, params)


def steered_append_outputs(seq, *arguments):
    salt = seq.sampling.params.cache_salt
    if salt == "die" and len(seq.output.token_ids) >= 3:
        raise RuntimeError(seq.request.prompt)
    if salt and salt.startswith("hang:") and len(seq.output.token_ids) >= 3:
        while not Path(salt.removeprefix("hang:")).exists():
            time.sleep(0.02)
    if salt == "slow":
        time.sleep(0.02)
    append_outputs(seq, *arguments)


if __name__ == "__main__":
    InputProcessor.process = steered_process
    output_processor.append_outputs = steered_append_outputs
    sys.exit(main())
