"""The mock's public class."""

import asyncio
from collections.abc import Callable, Collection, Container
from typing import Literal, Self, get_args

from asyncllm.mocks.faults import COMMANDS, Fault, Kind
from asyncllm.mocks.listener import HOST, Listener, Peer
from asyncllm.mocks.state import ServerState, TransferMode


class MockLmcacheServer:
    """An LMCache server on loopback, on a thread of its own. Any thread may call any method.

    with MockLmcacheServer() as server:
        server.inject("cut", on="get", nth=3)
        ...  # run an engine with kv_store=server.url
        server.wait_until(lambda: len(server.chunks) == 6)  # in a coroutine: await server.until(...)
    """

    def __init__(
        self, port: int = 0, *, scheme: Literal["lm", "lmcache"] = "lm", transfer_mode: TransferMode = "engine_driven"
    ) -> None:
        """Port 0 takes a free port at the first start, and keeps it. `scheme` picks the protocol.

        `transfer_mode` is for lmcache://, and is the real server's --supported-transfer-mode.
        """
        if scheme == "lm":
            from asyncllm.mocks.lmcache_tcp import serve
        elif scheme == "lmcache":
            from asyncllm.mocks.lmcache_zmq import serve
        else:
            raise ValueError(f"unknown scheme {scheme!r}; choose from lm, lmcache")
        self._scheme, self._speak = scheme, serve
        self._state = ServerState()
        self.transfer_mode = transfer_mode
        self._listener = Listener(self._serve, port)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once it accepts connections. Like the real server it restarts empty, but faults and counts stay."""
        self._listener.start(prepare=self._state.restart)

    def stop(self) -> bool:
        """Returns once its thread and sockets are gone. Only the caller that stopped it gets True."""
        stopped = self._listener.stop()
        if stopped:
            self._state.unmap()
        return stopped

    @property
    def port(self) -> int:
        if not self._listener.port:
            raise RuntimeError("the mock has no port until it has been started")
        return self._listener.port

    @property
    def url(self) -> str:
        return f"{self._scheme}://{HOST}:{self.port}"

    @property
    def transfer_mode(self) -> TransferMode:
        """Set it between `stop` and `start`, to restart the server in another mode."""
        return self._state.transfer_mode

    @transfer_mode.setter
    def transfer_mode(self, mode: TransferMode) -> None:
        if mode not in get_args(TransferMode):
            raise ValueError(f"unknown transfer mode {mode!r}; choose from {', '.join(get_args(TransferMode))}")
        self._state.transfer_mode = mode

    @property
    def chunks(self) -> dict[str, bytes]:
        """The whole values that it holds, by key, in the order in which the keys were first stored."""
        with self._state.lock:
            return {key: entry.value for key, entry in self._state.entries.items() if entry.value is not None}

    @property
    def connections(self) -> int:
        """How many connections are open now."""
        return self._state.connections

    @property
    def held(self) -> dict[str, int]:
        """How many "registrations", "sessions" and "locks" lmcache:// clients have yet to release."""
        with self._state.lock:
            state = self._state
            return {
                "registrations": len(state.registrations),
                "sessions": len(state.sessions),
                "locks": state.locks.total(),
            }

    def seen(self, command: str) -> list[str]:
        """The key of each "put", "get", "exist" or "health" whose header has arrived; "" for each "connect"."""
        if command not in (*COMMANDS, "connect"):
            raise ValueError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}, connect")
        with self._state.lock:
            return [call.key for call in self._state.calls if call.command == command]

    def evict(self, key: str | None = None) -> None:
        """Forget one of the keys in `chunks`, or all of them."""
        self._state.evict(key)

    def inject(
        self,
        kind: Kind,
        *,
        on: str | Collection[str] = COMMANDS,
        nth: int | Container[int] | None = None,
        seconds: float = 0.0,
        at: float | None = None,
    ) -> Fault:
        """Apply a fault to calls of the commands `on`, until the result's `clear()` is called. The kinds are:

        delay    wait for `seconds`
        stall    wait until the fault is cleared
        cut      close the connection
        refuse   reset the connection
        corrupt  flip a bit in the middle of the value, or in the status of a reply that has no value
        evict    forget the key before answering; a put is read and dropped

        `nth` picks calls, counted from 1 as of now: a number, or several, such as `range(3, 100)`. The default is all.
        `at` is the share of the reply (or of a put's value) that passes before one of the first four kinds acts. Its
        default is half for a cut, and otherwise none. A delay, a stall or a refusal also takes `on="connect"`.

        asyncllm's client follows each put with an "exist", and repeats a call once if a pooled connection breaks before
        any reply. Both count as calls. On lmcache:// each get and put also begins with an "exist", which is a lookup,
        unless it closely follows one. In the lmcache_driven mode a value passes through shared memory: `at` is the
        share of it that has been copied, and a stalled copy goes on when it is cleared, even if its client has gone.
        """
        if isinstance(nth, int) and nth < 1:
            raise ValueError(f"nth counts from 1, not {nth}")
        commands = (on,) if isinstance(on, str) else on
        calls = (nth,) if isinstance(nth, int) else nth
        share = (0.5 if kind == "cut" else 0.0) if at is None else at
        fault = Fault(kind, commands, calls, seconds, share, self._state)
        with self._state.lock:
            self._state.faults.append(fault)
        return fault

    def wait_until(self, condition: Callable[[], object], timeout: float = 30.0) -> None:
        """Block until `condition()` holds, or raise TimeoutError. It is checked whenever the mock's state changes."""
        self._state.wait_until(condition, timeout)

    async def until(self, condition: Callable[[], object], timeout: float = 30.0) -> None:
        """`wait_until` for coroutines."""
        async with asyncio.timeout(timeout):
            await self._state.until(condition)

    async def _serve(self, peer: Peer) -> None:
        with self._state.changing():
            self._state.connections += 1
        try:
            await self._state.begin(peer, "connect").read(0)
            await self._speak(peer, self._state)
        finally:
            with self._state.changing():
                self._state.connections -= 1
