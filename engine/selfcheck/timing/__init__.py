"""`surefoot selfcheck --bench`: times a full-size model with random weights, and the kernels at its sizes.

suite.py      the list of timings
engines.py    engines whose target and head are steered to recorded replies
recording.py  those replies, and the script that steers a model to them
traffic.py    a closed loop of requests, and what is measured of it; the modelled benchmark uses it too
kernels.py    memory bandwidth, attention and the logits pipeline
report.py     the table and the JSON
"""
