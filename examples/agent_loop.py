"""An agent that calls a tool until it can answer. Each step sends the whole history, and only its new part is computed.

asyncllm serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/agent_loop.py http://127.0.0.1:8000/v1    # needs `pip install openai`
"""

import json
import sys

from openai import OpenAI

MAX_STEPS = 5
FORECASTS = {"Paris": "18 degrees and sunny", "Oslo": "4 degrees and raining"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}]


def get_weather(city: str) -> str:
    return FORECASTS.get(city, "There is no forecast for that city")


def main(url: str) -> None:
    with OpenAI(base_url=url, api_key="none") as client:
        model = client.models.list().data[0].id
        history = [{"role": "user", "content": "What is the weather in Oslo?"}]
        for _ in range(MAX_STEPS):
            response = client.responses.create(model=model, input=history, tools=TOOLS, temperature=0)
            usage = response.usage
            print(f"{usage.input_tokens_details.cached_tokens} of {usage.input_tokens} prompt tokens were cached")
            calls = [item for item in response.output if item.type == "function_call"]
            if not calls:
                print(response.output_text)
                return
            history += response.output
            for call in calls:
                result = get_weather(**json.loads(call.arguments))
                print(f"{call.name}({call.arguments}): {result}")
                history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    sys.exit(f"No answer after {MAX_STEPS} steps")


if __name__ == "__main__":
    main(sys.argv[1])
