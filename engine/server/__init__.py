"""An OpenAI-compatible HTTP server.

A request passes through `request_limits`, a route in `app`, `admission` and `service`, which prepares it for the
engine. `generation` then runs it, and `response_writer` and `choices` write its output as JSON.
"""
