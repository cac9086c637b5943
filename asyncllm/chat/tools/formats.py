"""How each family of models writes its tool calls and its thoughts. `markup.py` explains the terms."""

from dataclasses import replace

from asyncllm.chat.tools.markup import CallFormat, Channels, Literals, Tags, ThoughtFormat

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = CallFormat("hermes", "<tool_call>", f"\n{_OBJECT}\n", "</tool_call>", "\n")
# For a model whose template and vocabulary show no format. SmolLM2 is trained on this one.
PLAIN = CallFormat("hermes", "<tool_call>", _OBJECT, "</tool_call>", ", ", "[CALLS]", bare=True)
LLAMA = CallFormat(
    "llama3_json",
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
    group="CALLS",
    bare=True,
    usually_bare=True,
)
MISTRAL = CallFormat("mistral", "[TOOL_CALLS]", _OBJECT, separator=", ", group="[CALLS]", short_ids=True)
MISTRAL_ARGS = CallFormat("mistral", "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", id_marker="[CALL_ID]", short_ids=True)

QWEN_XML = CallFormat(
    "qwen3_xml",
    "<tool_call>",
    "\n<function=NAME>\nARGUMENTS</function>\n",
    "</tool_call>",
    "\n",
    arguments=Tags("<parameter=KEY>\nVALUE\n</parameter>\n", python_words=True),
)
GLM = CallFormat(
    "glm47",
    "<tool_call>",
    "NAMEARGUMENTS",
    "</tool_call>",
    arguments=Tags("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),
)
GLM_LINES = replace(
    GLM,
    layout="NAME\nARGUMENTS",
    separator="\n",
    arguments=Tags("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
)
GEMMA4 = CallFormat(
    "gemma4",
    "<|tool_call>",
    "call:NAMEARGUMENTS",
    "<tool_call|>",
    arguments=Literals("{", ":", ",", "}", quote='<|"|>'),
    stop="<|tool_response>",
)
HARMONY = CallFormat(
    "openai",
    "<|channel|>commentary to=functions.",
    "NAME <|constrain|>json<|message|>ARGUMENTS",
    separator="<|call|><|start|>assistant",
    stop="<|call|>",
)

_KEYWORDS = Literals("(", "=", ", ", ")", python_words=True)
LFM2 = CallFormat("lfm2", "<|tool_call_start|>", "NAMEARGUMENTS", "<|tool_call_end|>", ", ", "[CALLS]", _KEYWORDS)
OLMO3 = CallFormat("olmo3", "<function_calls>", "NAMEARGUMENTS", "</function_calls>", "\n", "CALLS", _KEYWORDS)
PYTHONIC = replace(LFM2, name="pythonic", opener="<|python_tag|>", closer="", bare=True, usually_bare=True)
LLAMA4 = replace(PYTHONIC, name="llama4_pythonic", opener="<|python_start|>", closer="<|python_end|>")

DEEPSEEK_V31 = CallFormat(
    "deepseek_v31",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    group="CALLS",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    layout="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    separator="\n",
)


def _dsml(name: str, calls: str, invoke: str = "invoke", parameter: str = "parameter") -> CallFormat:
    layout = f'<｜DSML｜{invoke} name="NAME">\nARGUMENTS</｜DSML｜{invoke}>'
    tags = Tags(f'<｜DSML｜{parameter} name="KEY" string="IS_STRING">VALUE</｜DSML｜{parameter}>\n')
    return CallFormat(name, f"<｜DSML｜{calls}>", layout, f"</｜DSML｜{calls}>", "\n", "\nCALLS\n", tags)


DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", " calls", " invoke", " parameter")

# Where the evidence fits several, the first is taken.
ALL_CALLS = (
    *(HERMES, PLAIN, LLAMA, MISTRAL, MISTRAL_ARGS, QWEN_XML, GLM, GLM_LINES, GEMMA4, HARMONY),
    *(LFM2, OLMO3, LLAMA4, PYTHONIC, DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41),
)

THINK = ThoughtFormat("qwen3", "<think>", "</think>")
MISTRAL_THINK = ThoughtFormat("mistral", "[THINK]", "[/THINK]")
GEMMA4_THINK = ThoughtFormat("gemma4", "<|channel>thought", "<channel|>", padding="\n")
_CHANNELS = Channels(
    start="<|start|>assistant",
    channel="<|channel|>",
    recipient="to=functions.",
    body="<|message|>",
    end="<|end|>",
    stops=("<|call|>", "<|return|>"),
    thought="analysis",
    preamble="commentary",
    reply="final",
)
HARMONY_THINK = ThoughtFormat(
    "openai_gptoss",
    _CHANNELS.header(_CHANNELS.thought),
    _CHANNELS.end + _CHANNELS.start,
    channels=_CHANNELS,
    efforts=("low", "medium", "high"),
)
ALL_THOUGHTS = (HARMONY_THINK, GEMMA4_THINK, THINK, MISTRAL_THINK)

# The keys are vLLM's values for --tool-call-parser and --reasoning-parser.
CALL_FORMATS = {one.name: one for one in reversed(ALL_CALLS)} | {
    "glm45": GLM_LINES,
    "llama4_json": LLAMA,
    "poolside_v1": GLM_LINES,
    "qwen3_coder": QWEN_XML,
    "qwen3_json": HERMES,
}
THOUGHT_FORMATS = {one.name: one for one in ALL_THOUGHTS}
THOUGHT_FORMATS |= dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"), THINK)
THOUGHT_FORMATS |= dict.fromkeys(("glm45", "glm47", "nemotron_v3", "olmo3", "poolside_v1"), THINK)


def variants(calls: CallFormat) -> list[CallFormat]:
    """`calls`, and then the other formats of the same name."""
    return [calls, *(one for one in ALL_CALLS if one.name == calls.name and one != calls)]
