"""Agents' libraries on real models: two tool calls and a typed answer, streamed and not."""

import asyncio
import base64
import io
import json
import os

import openai
import pydantic
import pytest
from PIL import Image
from servers import anthropic_client, server_process

pytestmark = pytest.mark.slow
SMOL, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Use the tool to get the temperature in Oslo and the temperature in Lima."
SUMMARY = {"role": "user", "content": "Give both temperatures as JSON."}
DESCRIPTION = "Gives the temperature in one city."
TEMPERATURES = {"Oslo": 7, "Lima": 23}
MOST_TURNS = 4


class City(pydantic.BaseModel):
    city: str


class Report(pydantic.BaseModel):
    oslo_celsius: int
    lima_celsius: int


@pytest.fixture(scope="module", params=[SMOL, GRANITE], ids=["smol", "granite"])
def client(request, tmp_path_factory):
    flags = ["--format", "q4", "--name", "m", "--context", 8192, "--batch", 2, "--temperature", 0]
    flags += ["--reasoning-effort", "none", "--max-new-tokens", 160]
    # A conversion takes minutes, so one in a cache that the caller names is used.
    environment = {"TORCH_TIERS_CACHE": str(tmp_path_factory.mktemp("cache"))} | dict(os.environ)
    with server_process(request.param, *flags, env=environment) as (client, _, _):
        yield client


def by_chat(client, tool, is_streamed):
    def ask(**options):
        if not is_streamed:
            return client.chat.completions.parse(model="m", **options).choices[0].message
        with client.chat.completions.stream(model="m", **options) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    tools = [openai.pydantic_function_tool(City, name="get_temperature", description=DESCRIPTION)]
    for _ in range(MOST_TURNS):
        messages.append(message := ask(messages=messages, tools=tools))
        for call in message.tool_calls or ():
            result = tool(call.function.parsed_arguments.city)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            break
    return ask(messages=[*messages, SUMMARY], response_format=Report).parsed


def by_responses(client, tool, is_streamed):
    def ask(**options):
        if not is_streamed:
            return client.responses.parse(model="m", **options)
        with client.responses.stream(model="m", **options) as stream:
            return stream.get_final_response()

    items = [{"role": "user", "content": QUESTION}]
    tools = [openai.pydantic_function_tool(City, name="get_temperature", description=DESCRIPTION)]
    for _ in range(MOST_TURNS):
        items += (output := ask(input=items, tools=tools).output)
        for call in (calls := [each for each in output if each.type == "function_call"]):
            result = tool(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
        if not calls:
            break
    return ask(input=[*items, SUMMARY], text_format=Report).output_parsed


def by_anthropic(client, tool, is_streamed):
    def ask(**options):
        own, options = (
            anthropic_client(client).messages,
            options | {"model": "m", "max_tokens": 160},
        )
        if not is_streamed:
            return own.parse(**options)
        with own.stream(**options) as stream:
            return stream.get_final_message()

    messages = [{"role": "user", "content": QUESTION}]
    described = {"name": "get_temperature", "description": DESCRIPTION}
    tools = [described | {"input_schema": City.model_json_schema()}]
    for _ in range(MOST_TURNS):
        blocks = ask(messages=messages, tools=tools).content
        messages.append({"role": "assistant", "content": blocks})
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": tool(**each.input)}
            for each in blocks
            if each.type == "tool_use"
        ]
        if not results:
            break
        messages.append({"role": "user", "content": results})
    return ask(messages=[*messages, SUMMARY], output_format=Report).parsed_output


def by_pydantic_ai(client, tool, is_streamed):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=str(client.base_url), api_key="-")
    tools = [Tool(tool, description=DESCRIPTION)]
    agent = Agent(OpenAIChatModel("m", provider=provider), output_type=Report, tools=tools)

    async def run():
        if not is_streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as stream:
            return await stream.get_output()

    return asyncio.run(run())


def by_langchain(client, tool, is_streamed):
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=str(client.base_url), api_key="-", streaming=is_streamed)
    own = StructuredTool.from_function(tool, description=DESCRIPTION)
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(MOST_TURNS):
        message = model.bind_tools([own]).invoke(messages)
        messages += [message, *map(own.invoke, message.tool_calls)]
        if not message.tool_calls:
            break
    return model.with_structured_output(Report).invoke([*messages, SUMMARY])


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "loop", [by_chat, by_responses, by_anthropic, by_pydantic_ai, by_langchain]
)
def test_two_calls_lead_to_a_typed_answer(client, loop, is_streamed, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    asked = []

    def get_temperature(city: str) -> str:
        asked.append(city)
        return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."

    assert loop(client, get_temperature, is_streamed) == Report(oslo_celsius=7, lima_celsius=23)
    assert set(asked) == set(TEMPERATURES)


@pytest.mark.parametrize("client", [SMOL], ids=["smol"], indirect=True)
def test_a_schema_holds_after_a_real_thought(client):
    message = anthropic_client(client).messages.parse(
        model="m",
        messages=[{"role": "user", "content": "What is the capital of Norway? Answer in JSON."}],
        thinking={"type": "enabled", "budget_tokens": 24},
        max_tokens=64,
        output_format=City,
    )
    assert message.content[0].thinking and message.parsed_output == City(city="Oslo")


def test_a_real_model_sees_a_picture_in_a_data_url():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    Image.new("RGB", (320, 40), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this?"},
    ]
    with server_process(name, "--format", "int8", "--batch", 1, "--context", 2048) as (
        client,
        _,
        _,
    ):
        messages = [{"role": "user", "content": content}]
        answer = client.chat.completions.create(model=name, messages=messages, max_tokens=12)
    assert "red" in answer.choices[0].message.content.lower()
