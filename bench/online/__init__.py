"""`surefoot bench --url`: measures any server that has OpenAI's chat API, under load.

command.py sends the requests at each load level (load.py) through the streaming client (client.py), turns the timed
responses into results (summary.py, grading.py, results.py), and prints them (table.py).
"""
