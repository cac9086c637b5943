"""Mixed traffic against a server whose stores keep dying. Every answer must have the bits of an engine with no caches.

Beside it, a second engine is killed while it writes to disk, and restarted, over and over.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import httpx

from tests.soak import kills, vitals
from tests.soak.client import Client
from tests.soak.planted import FAULTS
from tests.soak.rig import running_rig
from tests.soak.traffic import Traffic

# A run goes on for at most this many more seconds, until every kind of event has happened.
OVERTIME = 240
KINDS = ["shared", "fresh", "chat", "repetitive", "constrained", "embedding"]
COUNTED = [
    *(f"{kind} requests" for kind in KINDS),
    *(f"restarts of {scheme}://" for scheme in ("lm", "lmcache")),
    "requests with n > 1",
    "tokens compared",
    "disconnects",
    "engine kills during a disk write",
    "tokens loaded from a killed engine's folder",
]
SCRAPED = {
    **{f"tokens from {tier}://": ("asyncllm_kv_store_hit_tokens_total", tier) for tier in ("file", "lmcache", "lm")},
    "tokens from the local cache": "vllm:prefix_cache_hits_total",
    "preemptions": "vllm:num_preemptions_total",
    "accepted draft tokens": "vllm:spec_decode_num_accepted_tokens_total",
    "failed calls to a store": "asyncllm_kv_store_errors_total",
}


class Soak:
    def __init__(self, rig, client, options):
        self.rig, self.client, self.options = rig, client, options
        self.seconds, self.samples, self.over = options.minutes * 60, [], asyncio.Event()

    async def run(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(self._ask())
            group.create_task(self._kill_engine())
            for scheme in self.rig.stores:
                group.create_task(self._kill_store(scheme))
            await self._watch()
            self.over.set()
        await self._judge()

    async def _ask(self):
        """In bursts: a large one fills the pool and the adapters' slots, and a lone request is drafted for."""
        random, url = self._random("traffic"), self.rig.server.url
        traffic = Traffic(random, self.rig.tokens_per_word)
        while not self.over.is_set():
            began, asks = time.monotonic(), [traffic.next() for _ in range(random.choice([1, 1, 2, 4, 8]))]
            leaving = [(traffic.next(), 10 ** random.uniform(-3, -1)) for _ in asks if random.random() < 0.2]
            await asyncio.gather(
                *(self.client.check(url, ask) for ask in asks), *(self.client.abandon(url, *one) for one in leaving)
            )
            self.samples.append(vitals.Vitals.of(self.rig.server.process))
            await self._rest((time.monotonic() - began) * (1 / self.options.duty - 1))

    async def _kill_store(self, scheme):
        random, server = self._random(scheme), self.rig.stores[scheme]
        await self._until_event(f"tokens from {scheme}://")
        while not self.over.is_set():
            await kills.restart(server, random.uniform(0, min(self.seconds / 10, 20)))
            self.client.events[f"restarts of {scheme}://"] += 1
            await self._rest(random.uniform(15, 90))

    async def _kill_engine(self):
        random = self._random("victim")
        traffic = Traffic(random, self.rig.tokens_per_word)
        while not self.over.is_set():
            await kills.kill_during_a_write(self.rig.victim, self.rig.victim_folder, traffic, self.client)
            await self._rest(random.uniform(5, 30))

    async def _watch(self):
        began, reported = time.monotonic(), 0
        while not self.client.failures:
            await asyncio.sleep(1)
            totals = await vitals.scrape(self.client.http, self.rig.server.url)
            for event, name in SCRAPED.items():
                self.client.events[event] = int(totals[name])
            elapsed = time.monotonic() - began
            if elapsed > self.seconds + (OVERTIME if self._missing() else 0):
                return
            if elapsed // 60 > reported:
                reported += 1
                print(f"{reported} min: {self.client.events['tokens compared']} tokens, {self.samples[-1]}", flush=True)

    async def _judge(self):
        http, url, failures = self.client.http, self.rig.server.url, self.client.failures
        if failures:
            return
        deadline = time.monotonic() + 60
        while (busy := await vitals.busy_gauges(http, url)) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        failures += [f"{name} stayed at {value}" for name, value in busy.items()]
        totals = await vitals.scrape(http, url)
        for name in ("vllm:request_success_total", "error"), ("asyncllm_kv_store_chunks_total", "corrupt"):
            failures += [f"{name} is {totals[name]}"] if totals[name] else []
        failures += [f"never happened: {event}" for event in self._missing()]
        failures += vitals.growth(self.samples)

    def _missing(self):
        return [event for event in [*COUNTED, *SCRAPED] if not self.client.events[event]]

    def _random(self, purpose):
        return Random(f"{self.options.seed} {purpose}")

    async def _until_event(self, event):
        while not (self.client.events[event] or self.over.is_set()):
            await self._rest(0.2)

    async def _rest(self, seconds):
        try:
            await asyncio.wait_for(self.over.wait(), seconds)
        except TimeoutError:
            return


async def soak(rig, options):
    # A connection is never reused, as the server may be closing an idle one at that moment.
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=300, limits=limits, trust_env=False, verify=False) as http:
        client = Client(http, rig.reference.url)
        run = Soak(rig, client, options)
        try:
            await run.run()
        finally:
            for event, count in sorted(client.events.items()):
                print(f"{count:>12,} {event}")
    print("After the warm-up: {}\nAt the end:        {}".format(*vitals.ends(run.samples)))
    return client.failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6), help="fixes the traffic, not the timing")
    parser.add_argument("--model", help="a Llama's name or folder, in place of the tiny model")
    parser.add_argument("--duty", type=float, default=1, help="the share of the time with requests open")
    parser.add_argument("--plant", choices=FAULTS, help="give the server a fault, to see the soak fail")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    print(f"Soaking for {options.minutes:g} minutes with --seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder, running_rig(Path(folder), options.model, options.plant) as rig:
        failures = asyncio.run(soak(rig, options))
    print(*(f"FAILED: {failure}" for failure in failures[:10]) if failures else ["Passed"], sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
