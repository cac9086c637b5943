"""The TCP connection that both LMCache clients use."""

import asyncio
import socket
from contextlib import closing

import pytest

from asyncllm.connectors.stores.connection import TcpConnection
from tests.connectors.support import turns


@pytest.fixture
async def pair(listener):
    """A connection with small slices, and the plain socket at its other end."""
    with closing(TcpConnection(socket.AF_INET, timeout=0.2, slice_bytes=100)) as connection:
        await connection.connect(listener.getsockname())
        with (await asyncio.get_running_loop().sock_accept(listener))[0] as peer:
            yield connection, peer


async def test_a_transfer_that_never_has_to_wait_still_yields(pair):
    connection, peer = pair
    peer.sendall(bytes(1000))
    for transfer in (connection.receive, connection.send):
        task = asyncio.create_task(transfer(bytearray(1000)))
        await turns(5)
        assert not task.done()
        await task


async def test_a_trickle_meets_the_deadline(pair):
    connection, peer = pair
    receive = asyncio.create_task(connection.receive(bytearray(100)))
    while not receive.done():
        peer.send(b"x")
        await asyncio.wait([receive], timeout=0.02)
    with pytest.raises(TimeoutError):
        await receive


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="only Linux has TCP_QUICKACK")
async def test_neither_end_is_left_waiting_on_nagle(pair):
    connection, peer = pair
    for _ in range(20):  # After some requests and replies, the kernel starts to delay its ACKs.
        await connection.send(b"?")
        peer.sendall(b"!")
        await connection.receive(bytearray(1))
    assert connection._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK)
    assert connection._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
