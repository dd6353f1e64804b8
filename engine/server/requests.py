# TEMPORARY ALIAS
from surefoot.engine.server.protocol import ChatFields as Conversation

__all__ = ["Conversation"]
