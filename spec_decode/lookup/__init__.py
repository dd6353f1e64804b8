"""The free sources of drafts. They run on the host, and need no weights."""
