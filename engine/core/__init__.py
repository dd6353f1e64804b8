"""The engine's loop, on the host.

engine.py is the loop. scheduler.py and block_pool.py choose what runs in a step. output_processor.py gives a step's
tokens to each sequence (sequence.py). engine_thread.py runs the loop behind `AsyncLLM` and the server.
"""
