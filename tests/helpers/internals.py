"""The one place where tests reach inside an `LLM` or an `AsyncLLM`."""

from surefoot import AsyncLLM


def engine_thread(llm):
    return llm._engine_thread


def engine(llm):
    return engine_thread(llm).engine if isinstance(llm, AsyncLLM) else llm._engine


def scheduler(llm):
    return engine(llm).scheduler


def runner(llm):
    return engine(llm).runner


def target_model(llm):
    return runner(llm).model


def device_state(llm):
    return runner(llm).device_state


def proposer(llm):
    return runner(llm).proposer


def draft_network(llm):
    """The draft model, or the EAGLE head."""
    return proposer(llm).drafter.network
