"""`surefoot bench MODEL`: compares speculative configs on engines in this process.

command.py drives the steps, in this order:

    plan.py               the configs, and the requests that each of them gets
    measure.py            warms up the engines (engines.py) and times them in turns (interleave.py)
    summary.py            turns the timings into the classes of results.py, and checks the replies against off
    speedup.py            works out the speed-ups, and recommends a config
    table.py, plot.py     show the results
"""
