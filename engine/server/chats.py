# TEMPORARY ALIAS
from surefoot.engine.server.chat_encoder import ChatRequestEncoder as Chats

__all__ = ["Chats"]
