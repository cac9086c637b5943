"""A follower as a Ray actor. It imports no torch until its job arrives."""

import os
import socket
import threading
from collections.abc import Mapping, Sequence

import ray

from asyncllm.ranks import follower_main, tickets
from asyncllm.ranks.channels import Channels
from asyncllm.types.errors import StartupError

CUT_OFF_SECONDS = 30  # how long the leader's machine may leave a pulse unacknowledged
EXIT_SECONDS = 2  # how long Ray gets to end this process, before it ends itself


def given_gpus() -> list[str]:
    """The GPUs that Ray has given to this task or actor, by their names in CUDA_VISIBLE_DEVICES."""
    return [str(gpu) for gpu in ray.get_gpu_ids()]


def device_of(gpu: str) -> str:
    """What this process calls one of those."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and gpu.isdecimal():
        return f"cuda:{gpu}"
    if gpu in (names := (visible or "").split(",")):
        return f"cuda:{names.index(gpu)}"
    raise StartupError(f"Ray has given rank 0 the GPU {gpu}: set CUDA_VISIBLE_DEVICES as it was for `ray start`")


class FollowerActor:
    def locate(self) -> tuple[str, str, int]:
        """Its node's address, its device and its process id."""
        gpus = given_gpus()
        return ray.util.get_node_ip_address(), device_of(gpus[0]) if gpus else "cpu", os.getpid()

    def serve(self, leader: tuple[str, int], own: Sequence[tickets.Ticket], variables: Mapping[str, str]) -> None:
        """Raises if it can't connect. Otherwise it never returns."""
        os.environ.update(variables)
        connections = [tickets.connect(leader, ticket) for ticket in own]
        # If the network fails, neither the leader nor Ray's head can end this process, and TCP would retry for a
        # quarter of an hour. Only Linux has this option.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            pulse = connections[Channels._fields.index("pulse")]
            pulse.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CUT_OFF_SECONDS)
        try:
            follower_main.serve(connections)
        finally:
            # Ray reports any other exit as a crash. But it needs the head for this, which may be what has failed.
            (last_resort := threading.Timer(EXIT_SECONDS, os._exit, [1])).start()
            ray.kill(ray.get_runtime_context().current_actor)
            last_resort.join()
