"""Runs llama.cpp's converter on several checkpoints in one process: convert.py SOURCE_FOLDER JSON.

The JSON lists each run's arguments. It is a process of its own, as the converter brings its own gguf package.
"""

import json
import sys
from pathlib import Path

import transformers


def main(source, runs):
    sys.path[:1] = [source, str(Path(source) / "gguf-py")]
    import conversion
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.llama import LlamaModel

    # The converter knows only published tokenizers, so each family is made to take the tests' byte-level one.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
    LlamaModel.set_vocab = TextModel.set_vocab
    for arguments in runs:
        [architecture] = json.loads((Path(arguments[0]) / "config.json").read_text())["architectures"]
        model_class = conversion.get_model_class(architecture)
        model_class.set_vocab = TextModel.set_vocab
        model_class.no_mtp = False  # --no-mtp sets it on the class
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
