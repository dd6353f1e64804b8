"""The lookup drafter for JSON replies.

`follower.py` finds the JSON in the reply so far, `state.py` parses it, `forecast.py` predicts the next text from that
state, `prompt_values.py` copies values from the prompt, and `drafter.py` turns the text into tokens.
"""
