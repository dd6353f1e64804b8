"""Turns prompts, chats and tools into token ids, and a request into sequences."""
