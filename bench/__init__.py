"""Benchmarks.

`surefoot bench` (docs/bench.md):

    command.py  the flags, and the choice between the two modes
    offline/    compares speculative configs on engines in this process
    online/     with --url, measures any OpenAI-compatible server under load

Scripts, each run as `python -m surefoot.bench.NAME` (docs/benchmarks.md, docs/race.md, docs/gpu.md):

    closing     whether replies stay valid when a token budget cuts them short
    decode      decoding speed against memory bandwidth, with and without a draft model
    growth      time and memory at ten times the usual size, and at start-up
    logits      the logits pipeline against transformers' processors
    long_job    `surefoot extract` over 100,000 rows, killed three times: its memory, and whether it is complete
    modelled    speculation on a modelled H100, with this machine as its host
    neighbours  how much each costly request holds up a plain stream
    race        Surefoot against llama.cpp, each through its server
    rounding    how far rounding moves the logprobs; peer_logprobs.py gets those of transformers and llama.cpp
    schemas     JSON Schema coverage and cost, beside other grammar libraries
    scripted    `surefoot bench` on generated models of Llama 3's shapes
    serving     the time that the server adds to each token
    soak        a server under mixed good, bad and abandoned requests

common/ holds what these share, and the built-in workload.
"""
