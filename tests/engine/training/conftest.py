import pytest

from tests.helpers import tiny


@pytest.fixture(scope="session")
def learnable_target(tmp_path_factory, tokenizer):
    """A target whose replies are regular enough to be learnt from a few."""
    model = tiny.random_model(len(tokenizer), sharpness=0.08, max_position_embeddings=2048)
    return tiny.save(tmp_path_factory.mktemp("learnable_target"), model, tokenizer)
