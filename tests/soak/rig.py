"""The soak's processes, each of which can be killed and started again at the same address."""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig, AutoTokenizer

from tests.adapters import ATTENTION, write_adapter
from tests.lmcache_server import real_tcp_server, real_zmq_server
from tests.servers import ChildServer
from tests.soak.traffic import ADAPTERS, BASE, WORDS
from tests.tiny_models import write_tiny_llama

CONTEXT = 1536
# About half of the shared documents, so that the disk evicts and the farther tiers are asked.
DISK_CHUNKS = 14


class Engine(ChildServer):
    def __init__(self, port, *arguments, fault=None):
        self.url = f"http://127.0.0.1:{port}"
        module = ["tests.soak.planted", fault] if fault else ["asyncllm"]
        command = [sys.executable, "-m", *module, "serve", *map(str, arguments), "--port", str(port)]
        super().__init__(command, [port], PYTHONPATH=str(Path(__file__).parents[2]))


class Rig(NamedTuple):
    server: Engine  # lives through the whole run
    reference: Engine
    victim: Engine
    victim_folder: Path
    stores: dict[str, ChildServer]  # by scheme
    tokens_per_word: float


@contextmanager
def running_rig(folder, model, fault):
    model = model or str(write_tiny_llama(folder / "model"))
    lm_port, *ports = _lasting_ports(6)
    stores = {"lmcache": real_zmq_server(ports=ports[3:]), "lm": real_tcp_server(lm_port)}
    disk = f"?max_size={DISK_CHUNKS * _chunk_bytes(model)}"
    tiers = [f"file://{folder}/kv{disk}", stores["lmcache"].url, f"lm://127.0.0.1:{lm_port}"]

    common = [model, "--served-model-name", BASE, "--max-model-len", CONTEXT, "--device", "cpu"]
    adapters = ["--enable-lora", "--max-cpu-loras", len(ADAPTERS), "--lora-modules"]
    for seed, name in enumerate(ADAPTERS):
        adapters.append(f"{name}={write_adapter(folder / name, model, seed, ATTENTION if seed % 2 else None)}")
    small_pool = ["--num-gpu-blocks-override", CONTEXT // 16 + 4]
    stored = [f"--kv-store={url}" for url in tiers]
    plain = ["--no-enable-prefix-caching", "--no-speculation", "--num-gpu-blocks-override", CONTEXT]
    engines = [
        Engine(ports[0], *common, *adapters, "--max-loras", 2, *small_pool, *stored, fault=fault),
        Engine(ports[1], *common, *adapters, "--max-loras", len(ADAPTERS), *plain),
        Engine(ports[2], *common, *small_pool, f"--kv-store=file://{folder}/victim{disk}"),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, [*stores.values(), *engines]))
        tokens = AutoTokenizer.from_pretrained(model).encode(" ".join(WORDS), add_special_tokens=False)
        yield Rig(*engines, folder / "victim", stores, len(tokens) / len(WORDS))


def _lasting_ports(count):
    """Ports below the ephemeral range, so that no other process is given one while its server is down."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := random.randrange(20000, 32768)))
            ports.add(port)
    return list(ports)


def _chunk_bytes(model):
    config = AutoConfig.from_pretrained(model)
    return 2 * config.num_hidden_layers * 256 * config.num_key_value_heads * config.head_dim * config.dtype.itemsize
