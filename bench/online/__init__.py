"""`surefoot bench --url`: any server that has OpenAI's chat API, under load."""
