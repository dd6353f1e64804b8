"""The lookup drafter for JSON replies.

`state.py` parses the reply so far, `forecast.py` predicts the next text from that state, `prompt_values.py` copies
values from the prompt, and `drafter.py` turns the text into tokens.
"""
