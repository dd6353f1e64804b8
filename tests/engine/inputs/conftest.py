import pytest

from tests.helpers import chat_templates, stand_in


@pytest.fixture(scope="session")
def stand_ins():
    """Stand-in models for any of `chat_templates`."""
    return stand_in.StandIn(stand_in.tokenizer_for(chat_templates.ALL, size=400))
