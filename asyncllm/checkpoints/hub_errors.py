"""Puts a failure of the hub's client into words: the cause, and the remedy."""

from huggingface_hub import constants, errors

_LOG_IN = "set HF_TOKEN to an access token, or run `hf auth login`"


def explain(name: str, error: BaseException) -> str:
    """The client often wraps the error that says most in a general one, so the whole chain of causes is searched."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(one, kinds) for one in causes)

    status = next((one.response.status_code for one in causes if isinstance(one, errors.HfHubHTTPError)), None)
    reason = str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__
    if has(errors.GatedRepoError):
        return f"it is gated: ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}"
    if has(errors.RevisionNotFoundError):
        return "it has no such revision: give --revision one of its branches, tags or commits"
    if has(errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private: check the spelling, or {_LOG_IN}"
    if has(errors.HFValidationError):
        return "that is no repository's name: give owner/name, or the path of a folder"
    if has(errors.OfflineModeIsEnabled):
        return "it is not in the local cache, and HF_HUB_OFFLINE is set: unset that for one start"
    if status in (401, 403):
        return f"the hub refused the access token (HTTP {status}): {_LOG_IN}, with the right to read this repository"
    if status is not None:
        return f"the hub answered with HTTP {status}: try again later, or name a local folder"
    remedy = "check the network, HTTPS_PROXY and HF_ENDPOINT, or name a local folder"
    if has(errors.LocalEntryNotFoundError, ConnectionError, TimeoutError):
        return f"it is not in the local cache, and {constants.ENDPOINT} can't be reached ({reason}): {remedy}"
    if isinstance(error, OSError) and error.errno:
        return f"its files can't be written ({reason}): make room in the hub's cache, or move that with HF_HOME"
    return f"the download failed ({reason}): {remedy}"
