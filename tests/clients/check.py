"""Checks agent frameworks against a running server: structured output and a tool loop, streamed and not.

Each keeps its default settings, but for the base URL, the key and the model's name. CI does not run this, as the
frameworks need an environment of their own. docs/apis.md has the commands.
"""

import argparse
import asyncio
import json
import os
import sys
from functools import partial

import agents
import anthropic
import instructor
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

EXTRACT = "Extract the person: Ada is 36 years old."
ASK = "What is the weather in Paris? Call get_weather."
cities = []  # that the tool has been called with


class Person(BaseModel):
    name: str
    age: int


class GetWeather(BaseModel):
    """Get the weather in a city."""

    city: str


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return "Sunny, 21 degrees"


# Each function below returns a Person if `structured`, and otherwise the text that ends a tool loop.


async def with_openai_chat(model, structured, stream):
    def ask(**fields):
        completions = openai.OpenAI().chat.completions
        if not stream:
            return completions.parse(model=model, **fields).choices[0].message
        with completions.stream(model=model, **fields) as events:
            return events.get_final_completion().choices[0].message

    if structured:
        return ask(messages=user(EXTRACT), response_format=Person).parsed
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
    first = ask(messages=user(ASK), tools=tools)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": get_weather(call.function.parsed_arguments.city)}
        for call in first.tool_calls or ()
    ]
    return ask(messages=[*user(ASK), first, *results], tools=tools).content


async def with_openai_responses(model, structured, stream):
    def ask(**fields):
        responses = openai.OpenAI().responses
        if not stream:
            return responses.parse(model=model, **fields)
        with responses.stream(model=model, **fields) as events:
            return events.get_final_response()

    if structured:
        return ask(input=EXTRACT, text_format=Person).output_parsed
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
    first = ask(input=ASK, tools=tools)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": get_weather(**json.loads(item.arguments))}
        for item in first.output
        if item.type == "function_call"
    ]
    return ask(input=results, previous_response_id=first.id, tools=tools).output_text


async def with_anthropic(model, structured, stream):
    client = anthropic.Anthropic()
    fields = {"model": model, "max_tokens": 1024}
    if not structured:
        tools = [anthropic.beta_tool(get_weather)]
        runner = client.beta.messages.tool_runner(**fields, messages=user(ASK), tools=tools, stream=stream)
        return runner.until_done().content[0].text
    fields |= {"messages": user(EXTRACT), "output_format": Person}
    if not stream:
        return client.messages.parse(**fields).parsed_output
    with client.messages.stream(**fields) as events:
        return events.get_final_message().parsed_output


async def with_pydantic_ai(provider, model, structured, stream):
    options = {"output_type": Person} if structured else {"tools": [get_weather]}
    agent = pydantic_ai.Agent(f"{provider}:{model}", **options)
    prompt = EXTRACT if structured else ASK
    if not stream:
        return (await agent.run(prompt)).output
    async with agent.run_stream(prompt) as result:
        return await result.get_output()


async def with_agents_sdk(model, structured, stream):
    options = {"output_type": Person} if structured else {"tools": [agents.function_tool(get_weather)]}
    # The SDK takes what comes before a slash for a provider's name.
    agent = agents.Agent(name="Assistant", model=f"openai/{model}", **options)
    prompt = EXTRACT if structured else ASK
    if not stream:
        return (await agents.Runner.run(agent, prompt)).final_output
    result = agents.Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_langchain(chat_model, model, structured, stream):
    llm = chat_model(model=model)
    if structured:
        chain = llm.with_structured_output(Person)
        return list(chain.stream(EXTRACT))[-1] if stream else chain.invoke(EXTRACT)
    agent = create_agent(llm, [get_weather])
    if not stream:
        return agent.invoke({"messages": user(ASK)})["messages"][-1].text
    events = agent.stream({"messages": user(ASK)}, stream_mode=["messages", "values"])
    states = [state for mode, state in events if mode == "values"]
    return states[-1]["messages"][-1].text


async def with_instructor(make_client, model, structured, stream):
    """instructor runs no tools, so its loop is one extraction for the call, and another for the answer."""

    class Answer(BaseModel):
        text: str

    def ask(response_model, messages):
        fields = {"model": model, "max_tokens": 1024, "response_model": response_model, "messages": messages}
        if not stream:
            return make_client().create(**fields)
        *_, last = make_client().create_partial(**fields)
        return response_model(**last.model_dump())

    if structured:
        return ask(Person, user(EXTRACT))
    call = ask(GetWeather, user(ASK))
    asked = {"role": "assistant", "content": call.model_dump_json()}
    return ask(Answer, [*user(ASK), asked, *user(get_weather(call.city))]).text


CLIENTS = {
    "openai, chat": with_openai_chat,
    "openai, Responses": with_openai_responses,
    "anthropic": with_anthropic,
    "pydantic-ai, openai": partial(with_pydantic_ai, "openai"),
    "pydantic-ai, openai-chat": partial(with_pydantic_ai, "openai-chat"),
    "pydantic-ai, anthropic": partial(with_pydantic_ai, "anthropic"),
    "Agents SDK": with_agents_sdk,
    "LangChain, openai": partial(with_langchain, ChatOpenAI),
    "LangChain, Responses": partial(with_langchain, partial(ChatOpenAI, use_responses_api=True)),
    "LangChain, anthropic": partial(with_langchain, ChatAnthropic),
    "instructor, openai": partial(with_instructor, lambda: instructor.from_openai(openai.OpenAI())),
    "instructor, anthropic": partial(with_instructor, lambda: instructor.from_anthropic(anthropic.Anthropic())),
}


def user(text):
    return [{"role": "user", "content": text}]


async def outcome(client, model, structured, stream):
    cities.clear()
    try:
        result = await client(model, structured, stream)
    except Exception as error:
        return f"failed: {error!r:.300}"
    if structured:
        return "ok" if isinstance(result, Person) else f"failed: {result!r:.100}"
    if not cities:
        return "the model made no call"
    return "ok" if result else "the model gave no answer"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="The server's address, such as http://127.0.0.1:8000.")
    parser.add_argument("--only", default="", help="Check the clients whose names contain this.")
    args = parser.parse_args()
    os.environ.update(OPENAI_BASE_URL=f"{args.url}/v1", ANTHROPIC_BASE_URL=args.url, ANTHROPIC_API_URL=args.url)
    os.environ.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none", LANGSMITH_TRACING="false")
    agents.set_tracing_disabled(True)  # or it uploads each run to OpenAI
    model = openai.OpenAI().models.list().data[0].id

    print("| Client | Structured | Structured, streamed | Tool loop | Tool loop, streamed |\n|---|---|---|---|---|")
    outcomes = []
    for name, client in CLIENTS.items():
        if args.only in name:
            cases = [(structured, stream) for structured in (True, False) for stream in (False, True)]
            row = [await outcome(client, model, *case) for case in cases]
            print(f"| {name} | {' | '.join(row)} |", flush=True)
            outcomes += row
    return int(set(outcomes) != {"ok"})


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
