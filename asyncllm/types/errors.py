"""The errors that callers can catch."""


class StartupError(ValueError):
    """The engine can't start with this model, device or store. The message is one line and names the remedy."""


class TokenizerError(StartupError):
    """Another tokenizer would help. `fault` is the message without that remedy, which a draft model does not have."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(f"{fault}: {remedy} with --tokenizer" if remedy else fault)
        self.fault = fault


class VLLMValidationError(ValueError):
    """A request is invalid. `parameter` names the field."""

    def __init__(self, message: str, *, parameter: str | None = None, value: object = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value


class PromptTooLongError(VLLMValidationError):
    """The prompt leaves no room for an answer. An agent that is told so can shorten its history and try again."""


class EngineGenerateError(RuntimeError):
    """One request failed; the engine goes on."""


class DeadEndError(EngineGenerateError):
    """The request's own constraints rule out every next token."""


class EngineDeadError(RuntimeError):
    """The engine has failed or was shut down."""
