"""`surefoot run-batch` answers as the server does, and resumes."""

import json

import openai

from surefoot.engine.cli.main import main
from tests.helpers import serving, tiny

GREEDY = {"model": "tiny", "temperature": 0}
REQUESTS = [
    (serving.CHAT, {**GREEDY, **serving.HELLO, "response_format": serving.schema_format(tiny.SMALL_PET)}),
    (serving.COMPLETIONS, {**GREEDY, "prompt": ["the", "cat"], "max_tokens": 4}),
    (serving.MESSAGES, {**GREEDY, **serving.HELLO, "max_tokens": 4}),
    (serving.RESPONSES, {**GREEDY, "input": "Hello", "max_output_tokens": 16}),
    (serving.CHAT, {**GREEDY, **serving.HELLO, "top_p": 7}),
]
BAD_ROWS = [
    ({"url": "/v1/embeddings", "body": {}}, "/v1/embeddings"),
    ({"url": serving.CHAT, "body": {**serving.HELLO, "stream": True}}, "cannot stream"),
    ({"url": serving.CHAT, "body": {**serving.HELLO, "model": "gpt-4o"}}, "--served-model-name"),
    ({"url": serving.CHAT}, 'no "body"'),
]


def content_of(body):
    texts = [item["content"] for item in body.get("output", ())]
    return body.get("choices"), body.get("content"), body.get("error"), texts


def test_a_batch(long_target, server, tmp_path, capfd):
    rows = [{"custom_id": "same", "method": "POST", "url": url, "body": body} for url, body in REQUESTS]
    rows += [row for row, _ in BAD_ROWS]
    requests = tmp_path / "in.jsonl"
    requests.write_text("".join(json.dumps(row) + "\r\n" for row in rows) + "{torn", encoding="utf-16")
    output = tmp_path / "out.jsonl"
    command = ["run-batch", long_target, "-i", str(requests), "-o", str(output), "--served-model-name", "tiny"]
    assert main(command) == 0
    first_line, second_line, *_ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first_line + second_line[:30])
    assert main([*command, "--temperature", "0.5"]) == 2
    assert main(command) == 0
    assert "10 rows: 4 succeeded, 6 failed; 1 were done before" in capfd.readouterr().err
    assert output.read_bytes().startswith(first_line)

    results = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [result["custom_id"] for result in results] == ["same"] * 5 + [None] * 5
    openai.types.chat.ChatCompletion.model_validate(results[0]["response"]["body"])
    for (url, body), result in zip(REQUESTS, results[:5], strict=True):
        status, text = server.call(url, body)
        assert result["response"]["status_code"] == status
        assert content_of(result["response"]["body"]) == content_of(json.loads(text))
        assert result["error"] == json.loads(text).get("error")
    for cause, result in zip([*(cause for _, cause in BAD_ROWS), "line 10"], results[5:], strict=True):
        assert cause in result["error"]["message"]
