"""Surefoot against llama.cpp, each through its server: `python -m surefoot.bench.race`.

For each scenario (scenarios.py), it starts the servers (servers.py), times them in turns (runs.py), and compares the
figures (results.py), which it prints (table.py), saves (saved.py) and draws (chart.py).
"""
