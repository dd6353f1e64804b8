"""Lookup drafters, which draft from text that is already known. They run on the host, and need no weights.

- `suffix.py`: suffix decoding over the sequence and earlier replies, and predicted outputs.
- `forced.py`: jump-forward text, which the grammar forces.
- `json/`: the likely next text of a JSON reply, from its schema, its layout and the prompt.
- `factory.py`: chooses among them for each sequence.
"""
