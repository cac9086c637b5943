"""A small streaming client for any server with OpenAI's API."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple

import httpx

from asyncllm.cli.report import ServerError

CONNECT_SECONDS = 10
KEEP_ALIVE_SECONDS = 2  # shorter than servers allow, so that none closes a connection just as we reuse it
ERROR_BYTES = 65536  # the most to read of an error's body


class ReportedUsage(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


class AnswerDelta(NamedTuple):
    """What one streamed event adds to an answer. It may hold several tokens, or none."""

    text: str
    reasoning: str
    finish_reason: str | None
    usage: ReportedUsage | None


class OpenAIClient:
    def __init__(self, url: str, api_key: str | None, timeout: float | None = None) -> None:
        self._url = _api_root(url)
        self.address = str(self._url.copy_with(userinfo=b"", query=None))  # without any password, for messages
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise ServerError("--api-key must be printable ASCII, with no space at its ends")
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout = httpx.Timeout(timeout, connect=CONNECT_SECONDS)
        self._tls = httpx.create_ssl_context()  # slow to make, so all connections share one
        # Each connection gets an httpx client of its own. One shared pool would spend, on every request, time that is
        # quadratic in its number of connections.
        self._idle: list[httpx.AsyncClient] = []

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def first_model(self) -> str:
        async with self._request("GET", "models") as response:
            try:
                return str(json.loads(await response.aread())["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ServerError(f"{self.address}/models lists no model: check --url, or give --model") from None

    async def stream(self, route: str, body: dict[str, Any]) -> AsyncGenerator[AnswerDelta, None]:
        """Streams the answer to a chat or a completion. Raises `ServerError` if it breaks off."""
        finished = False
        async with self._request("POST", route, json.dumps(body | {"stream": True})) as response:
            if not (kind := response.headers.get("content-type", "nothing")).startswith("text/event-stream"):
                raise ServerError(f"{self.address}/{route} sent {kind}, not a stream of events")
            async with aclosing(events(response.aiter_bytes())) as stream:
                async for data in stream:  # read past [DONE], or the connection could not be used again
                    if data == b"[DONE]":
                        finished = True
                    else:
                        delta = _parse_event(data)
                        finished = finished or delta.finish_reason is not None
                        yield delta
        if not finished:
            raise ServerError("the stream ended in the middle of the answer")

    @asynccontextmanager
    async def _request(self, method: str, route: str, body: str | None = None) -> AsyncIterator[httpx.Response]:
        http = self._idle.pop() if self._idle else self._new_connection()
        url = self._url.copy_with(path=f"{self._url.path}/{route}")
        try:
            async with http.stream(method, url, content=body) as response:
                if not response.is_success:
                    raise ServerError(await _refusal(response), response.status_code)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerError(f"can't connect to {self.address}: {_cause(error)}. Check --url") from error
        except httpx.TimeoutException as error:
            raise ServerError(f"the server was silent for {self._timeout.read:g} s") from error
        except httpx.HTTPError as error:
            raise ServerError(f"the connection to {self.address} broke: {_cause(error)}") from error
        finally:
            self._idle.append(http)

    def _new_connection(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._headers,
            timeout=self._timeout,
            verify=self._tls,
            limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS),
            trust_env=self._url.host not in ("localhost", "127.0.0.1", "::1"),  # bypass any proxy for these
        )


async def events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yields the data of each server-sent event. httpx's `aiter_lines` would wrongly split a line at U+2028 too."""
    rest = b""
    data: list[bytes] = []
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif data and not line.strip():
                if event := b"\n".join(data):
                    yield event
                data.clear()


def _api_root(url: str) -> httpx.URL:
    try:
        root = httpx.URL(url if "://" in url else f"http://{url}")
        if root.scheme in ("http", "https") and root.host and 0 <= (root.port or 0) < 65536:
            return root.copy_with(path=root.path.rstrip("/") or "/v1")
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ServerError("--url must have the form http://HOST:PORT/v1, or the same with https")


def _parse_event(data: bytes) -> AnswerDelta:
    try:
        event = json.loads(data)
        if event.get("error"):
            raise ServerError(f"the answer failed: {_message(data)}")
        choice = (event.get("choices") or [{}])[0]
        if (finish_reason := choice.get("finish_reason")) in ("error", "abort"):
            raise ServerError(f"the answer failed: its finish_reason is {finish_reason}")
        delta = choice.get("delta") or {}
        text = delta.get("content") or delta.get("refusal") or choice.get("text") or ""
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if isinstance(text, str) and isinstance(reasoning, str):
            usage = _usage(event["usage"]) if event.get("usage") else None
            return AnswerDelta(text, reasoning, finish_reason or None, usage)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ServerError(f"an event is not in OpenAI's format: {data.decode(errors='replace')}")


def _usage(usage: dict[str, Any]) -> ReportedUsage:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    prompt, output = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    return ReportedUsage(prompt, output, None if cached is None else int(cached))


async def _refusal(response: httpx.Response) -> str:
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk) > ERROR_BYTES:
            break
    hint = " (check --api-key)" if response.status_code in (401, 403) else ""
    return f"HTTP {response.status_code} from {response.url.path}{hint}: {_message(body) or response.reason_phrase}"


def _message(body: bytes) -> str:
    """Finds an error's message. Servers put it at error.message, error, message or detail, or send plain text."""
    try:
        found = json.loads(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return str(found)


def _cause(error: BaseException) -> str:
    """Why a connection failed. httpx's own message is often empty, or says only that all attempts failed."""
    reason = str(error) or type(error).__name__
    while inner := error.__cause__ or error.__context__:
        error = inner
        if isinstance(error, ConnectionRefusedError):
            return "nothing listens there"
    return reason
