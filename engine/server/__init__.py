"""An HTTP server that speaks OpenAI's and Anthropic's APIs.

A request passes through `request_limits`, a route in `app`, `admission` and `service`, which prepares it for the
engine. `generation` then runs it, and `response_writer` and `choices` write its output as JSON.

`responses` and `messages` translate their requests to a chat completion's, and write its output with `block_writer`.
"""
