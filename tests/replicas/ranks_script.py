"""A user's program that puts ranks on Ray. Each line of input is a JSON list: a function here, and its arguments.

Actors import this file too, so whatever needs torch is imported late.
"""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from importlib import import_module
from unittest import mock

import asyncllm
from asyncllm.ranks.channels import Channels
from asyncllm.ranks.ray_cluster import Resources, find_cluster
from asyncllm.replicas.fleet import Fleet

SIZES = [1, 2, 4]
kept = []  # Ray would end an actor whose handle is dropped, which would hide a failure to kill it
held = ExitStack()  # what the functions make stays, until `release`


def release():
    held.close()


def generate(model, prompt):
    signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(1))
    settings = {"device": "cpu", "kv_cache_memory_bytes": 2**26, "distributed_executor_backend": "ray"}
    llm = held.enter_context(asyncllm.LLM(model, tensor_parallel_size=2, **settings))
    params = asyncllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    tokens = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids
    return {"tokens": tokens, "has_own_handler": signal.getsignal(signal.SIGTERM) is handler}


def launcher_for(size, device):
    assert find_cluster()
    from asyncllm.ranks.on_ray import RayLauncher

    launcher = RayLauncher(size, device, SIZES)
    held.callback(launcher.kill)
    kept.append(launcher)
    return launcher


def place(size, device):
    return launcher_for(size, device).placements


def place_without_patience(size, device):
    with mock.patch("asyncllm.ranks.ray_group.FREE_SECONDS", 0.1):
        return place(size, device)


def start(device, engines, *names):
    """Gives the placements of two ranks, the follower's values of those variables, and its pulse's time limit."""
    launcher = launcher_for(2, device)
    with mock.patch.dict(os.environ, ASYNCLLM_NUM_ENGINES=engines):
        (connections,) = launcher.start()
    channels = held.enter_context(closing(Channels.over(connections)))
    channels.steps.send(partial(report, names))
    return launcher.placements, *channels.steps.receive()


def report(names, channels, fail):
    limit = channels.pulse.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
    channels.steps.send(([os.environ.get(name) for name in names], limit))


def start_with_a_dead_follower():
    launcher = launcher_for(2, "cpu")
    launcher._actors[0].__ray_terminate__.remote()
    with mock.patch("asyncllm.ranks.on_ray.START_SECONDS", 30):
        launcher.start()


def place_in_a_replicas_group(*requests):
    """Places an actor as Serve would place a replica of two ranks on GPUs."""
    assert find_cluster()
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    options = Fleet(1, tensor_parallel_size=2).placement(Resources(1, 1))
    group = ray.util.placement_group(options["placement_group_bundles"])
    held.callback(ray.util.remove_placement_group, group)
    strategy = PlacementGroupSchedulingStrategy(group, 0)
    leader = ray.remote(scheduling_strategy=strategy, **options["ray_actor_options"])(Leader).remote()
    kept.append(leader)
    return ray.get([leader.place.remote(*request) for request in requests])


def release_in_the_group():
    import ray

    ray.get(kept[-1].release.remote())


class Leader:
    def place(self, size, device):
        return answer(place, size, device), os.environ.get("CUDA_VISIBLE_DEVICES")

    def release(self):
        release()


def answer(function, *arguments):
    try:
        return function(*arguments)
    except asyncllm.StartupError as error:
        return str(error)


def main():
    answers = sys.stdout
    with held, redirect_stdout(sys.stderr):  # Ray prints its actors' logs
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(answer(globals()[name], *arguments)), file=answers, flush=True)


if __name__ == "__main__":
    import_module(__spec__.name).main()  # what is sent to an actor must have a name that it can import
