from asyncllm.chat.events import ArgumentsDelta, ReasoningDelta, TextDelta, ToolCallStart


def collect(events):
    """Reasoning, text and calls, as a client would add them up."""
    reasoning, text, calls = "", "", []
    for event in events:
        match event:
            case ReasoningDelta():
                reasoning += event.text
            case TextDelta():
                text += event.text
            case ToolCallStart():
                assert event.index == len(calls)
                calls.append((event.name, ""))
            case ArgumentsDelta():
                assert event.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
        assert getattr(event, "text", None) != ""
    return reasoning, text, calls
