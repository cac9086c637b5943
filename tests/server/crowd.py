"""Many streams at once, on bare sockets: an HTTP client library would cost more than the server does."""

import asyncio
import json
import random
from contextlib import closing


async def post(port, path, body):
    """The connection, once the response's head has come. `body` is JSON, or its bytes."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    writer.write(b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(content)))
    writer.write(content)
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head.split()[1]), reader, writer


async def events(reader):
    """Yields the server-sent events of a chunked body."""
    rest = b""
    while True:
        size = int(await reader.readline() or b"0", 16)
        assert size, "the stream was cut"
        *whole, rest = (rest + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
        for event in whole:
            if event == b"data: [DONE]":
                return
            yield event.removeprefix(b"data: ")


class Crowd:
    """A third of its clients ask for an endless answer, and leave: before its first event, or after a few."""

    def __init__(self, port, count, tokens):
        self._port, self._tokens = port, tokens
        rng = random.Random(0)
        leavers = set(rng.sample(range(count), count // 3))
        self._patience = [rng.randrange(8) if index in leavers else None for index in range(count)]
        self._connections = []

    async def open(self):
        for start in range(0, len(self._patience), 10):
            indexes = range(len(self._patience))[start : start + 10]
            self._connections += await asyncio.gather(*map(self._open, indexes))

    async def finish(self):
        """The usage that each client that stayed was told."""
        usages = await asyncio.gather(*map(self._read, self._connections, self._patience))
        return [usage for usage, patience in zip(usages, self._patience, strict=True) if patience is None]

    async def _open(self, index):
        body = {"prompt": f"Client {index}", "ignore_eos": True, "stream": True}
        body |= {"max_tokens": self._tokens if self._patience[index] is None else None}
        status, *connection = await post(
            self._port, "/v1/completions", body | {"stream_options": {"include_usage": True}}
        )
        assert status == 200
        return connection

    async def _read(self, connection, patience):
        reader, writer = connection
        with closing(writer):
            stream = events(reader)
            if patience is None:
                return json.loads([event async for event in stream][-1])["usage"]
            for _ in range(patience):
                await anext(stream, None)
            await stream.aclose()
