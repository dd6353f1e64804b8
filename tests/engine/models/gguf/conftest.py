import pytest

from tests.helpers import gguf_files, tiny


@pytest.fixture(scope="package")
def packed(tmp_path_factory, tokenizer):
    """A file with a matrix of every packed type, and the transformers model that has the same values."""
    model = gguf_files.wide_model(len(tokenizer))
    path = tmp_path_factory.mktemp("packed") / "tiny-Q4_K_M.gguf"
    return gguf_files.save(path, model, tokenizer, gguf_files.PACKED_TYPES), model


@pytest.fixture(scope="package")
def model(tokenizer):
    """The same model as `target`."""
    return tiny.random_model(len(tokenizer))


@pytest.fixture
def save(tmp_path, model, tokenizer):
    """Writes `model` in float32, with the changes that `gguf_files.save` takes."""
    return lambda name="tiny.gguf", **changes: gguf_files.save(tmp_path / name, model, tokenizer, **changes)
