"""A tool loop in each agent library, as its own manual would write it. It runs in the clients' venv.

Each loop prints a line of JSON when its tool is called, and waits for a line back, so that the test can restart the
server. At its end it prints the answer, and the prompt tokens and cached tokens of each step.
"""

import asyncio
import json
import sys

MODEL, SYSTEM, MAX_TOKENS = "smol", "You are a weather assistant.", 80
DESCRIPTION = "Get the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
STEPS = range(4)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(json.dumps({"city": city}), flush=True)
    return input()


def tokens(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def openai_responses(question, stream):
    from openai import OpenAI

    responses, history, steps = OpenAI().responses, [{"role": "user", "content": question}], []
    tools = [{"type": "function", "name": "get_weather", "description": DESCRIPTION, "parameters": CITY}]
    options = {"model": MODEL, "instructions": SYSTEM, "tools": tools, "max_output_tokens": MAX_TOKENS}
    for _ in STEPS:
        if stream:
            with responses.stream(input=history, **options) as events:
                response = events.get_final_response()
        else:
            response = responses.create(input=history, **options)
        steps.append(tokens(response.usage))
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text, steps
        history += response.output
        for call in calls:
            output = get_weather(**json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def openai_agents(question, stream):
    from agents import Agent, ModelSettings, Runner, function_tool

    settings = ModelSettings(max_tokens=MAX_TOKENS)
    agent = Agent(
        "Weather", instructions=SYSTEM, model=MODEL, model_settings=settings, tools=[function_tool(get_weather)]
    )

    async def run():
        if not stream:
            return await Runner.run(agent, question, max_turns=len(STEPS))
        result = Runner.run_streamed(agent, question, max_turns=len(STEPS))
        async for _ in result.stream_events():
            pass
        return result

    result = asyncio.run(run())
    return result.final_output, [tokens(response.usage) for response in result.raw_responses]


def anthropic_messages(question, stream):
    from anthropic import Anthropic, beta_tool

    options = {"model": MODEL, "system": SYSTEM, "max_tokens": MAX_TOKENS, "tools": [beta_tool(get_weather)]}
    runner = Anthropic().beta.messages.tool_runner(
        messages=[{"role": "user", "content": question}], stream=stream, max_iterations=len(STEPS), **options
    )
    messages = [step.get_final_message() if stream else step for step in runner]
    usages = [message.usage for message in messages]
    steps = [(one.input_tokens + one.cache_read_input_tokens, one.cache_read_input_tokens) for one in usages]
    return messages[-1].content[-1].text, steps


def langchain_chat(question, stream, **options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather, history, steps = tool(get_weather), [("system", SYSTEM), ("user", question)], []
    model = ChatOpenAI(model=MODEL, max_tokens=MAX_TOKENS, stream_usage=True, **options).bind_tools([weather])
    for _ in STEPS:
        first, *chunks = model.stream(history) if stream else [model.invoke(history)]
        message = sum(chunks, first)
        usage = message.usage_metadata
        steps.append((usage["input_tokens"], usage["input_token_details"]["cache_read"]))
        if not message.tool_calls:
            return message.text, steps
        history += [message, *map(weather.invoke, message.tool_calls)]


def langchain_responses(question, stream):
    return langchain_chat(question, stream, use_responses_api=True)


if __name__ == "__main__":
    loop, question, mode = sys.argv[1:]
    answer, steps = globals()[loop](question, mode == "streamed")
    print(json.dumps({"answer": answer, "steps": steps}))
