"""What every front end shares: prompts, chats and tools become token ids, and a request becomes sequences.

`reply_parser.py` goes the other way, from a reply's text to content, reasoning and tool calls.
"""
