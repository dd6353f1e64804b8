"""Fixtures that all the tests share: tiny generated models, and engines and a server that run them."""

import functools
import gc
import json

import pytest
import torch
import transformers

from surefoot import LLM
from surefoot.engine.config import EngineConfig
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from tests import ON_GPU
from tests.helpers import eagle_oracle, tiny

transformers.logging.disable_progress_bar()

if ON_GPU:  # the tests expect a seed to fix the reply, which on a GPU needs batch_invariant
    EngineConfig.model_fields["batch_invariant"].default = True
    EngineConfig.model_rebuild(force=True)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported
    gc.set_threshold(50_000)  # the tests of distribution keep thousands of replies alive


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports what was frozen as leaked


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.byte_tokenizer()


@pytest.fixture(scope="session")
def target(tmp_path_factory, tokenizer):
    return tiny.save(tmp_path_factory.mktemp("target"), tiny.random_model(len(tokenizer)), tokenizer)


@pytest.fixture(scope="session")
def drafter(tmp_path_factory, tokenizer):
    model = tiny.perturb(tiny.random_model(len(tokenizer)), 0.02)
    return tiny.save(tmp_path_factory.mktemp("drafter"), model, tokenizer)


@pytest.fixture(scope="session")
def heads(tmp_path_factory, tokenizer):
    """By method, the config of a generated head for `target`, and its oracle."""
    model = tiny.random_model(len(tokenizer))
    layouts = {"eagle": eagle_oracle.LAYOUTS[0], "eagle3": "surefoot"}
    return {
        method: eagle_oracle.save_head(tmp_path_factory.mktemp(method), layouts[method], model) for method in layouts
    }


@pytest.fixture(scope="session")
def headed(tmp_path_factory, tokenizer):
    """Returns a target's folder, and the config of its head, for one of `tiny.HEAD_KINDS`."""
    return functools.cache(lambda kind: tiny.save_with_head(tmp_path_factory.mktemp(kind), kind, tokenizer)[1:])


@pytest.fixture(scope="session")
def family_model(tmp_path_factory, tokenizer):
    """Returns the folder of one of `TINY_FAMILIES`. With `noise`, it is a drafter for the one without."""

    @functools.cache
    def folder(name, noise=0.0):
        model = tiny.random_model(len(tokenizer), **TINY_FAMILIES[name], max_position_embeddings=4096)
        return tiny.save(tmp_path_factory.mktemp("family"), tiny.perturb(model, noise), tokenizer)

    return folder


@pytest.fixture(scope="session")
def plain(target):
    return LLM(target, speculative_config="off", enable_prefix_caching=False)


@pytest.fixture(scope="session")
def speculating(target, drafter):
    return LLM(target, speculative_config=tiny.drafting(drafter, 4))


@pytest.fixture(scope="session")
def long_target(tmp_path_factory, tokenizer):
    """`target`, with a context that has room for tools."""
    model = tiny.random_model(len(tokenizer), max_position_embeddings=8192)
    return tiny.save(tmp_path_factory.mktemp("long_target"), model, tokenizer)


@pytest.fixture(scope="session")
def server(long_target):
    from tests.helpers.serving import Server  # here, so that the engine's tests run without the server's packages

    with Server(
        long_target, "--speculative-config", json.dumps(tiny.drafting(long_target, 3, combine=True))
    ) as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
