"""Random traffic for a simulation."""

import random
from functools import partial

from asyncllm.engine.scheduling.sequence import State
from asyncllm.worker.messages import PENDING_TOKEN
from tests.engine.scheduling.hybrid_simulation import HybridSimulation, SnapshotOffload
from tests.engine.scheduling.simulation import VOCABULARY, Oracle, Simulation, SlowGuide, SlowOffload, expected_tokens
from tests.engine.scheduling.window_offload import WindowOffload


class Stingy:
    """A prefill limiter that gives a prompt any number of rows, or none."""

    def __init__(self, rng):
        self._rng = rng

    def prefill_limit(self, decoding, joining):
        assert decoding
        return lambda start, rows, scored: self._rng.randint(0, rows)


def late_guides(sequences):
    return [sequence.guide for sequence in sequences if sequence.guide and sequence.guide.is_late]


def variants(simulation, first, rng):
    """More requests with the same prompt: its further answers, one with an adapter, or one that fails."""
    add = partial(simulation.add, first.tokens, first.params.max_tokens, cache_salt=first.cache_salt)
    if (kind := rng.random()) < 0.15:
        return [add(sibling_of=first) for _ in range(rng.randint(1, 3))]
    if kind < 0.25:
        return [add(adapter=rng.choice([b"one", b"two"]))]
    if kind < 0.3:
        simulation.failing.add(failing := add())
        return [failing]
    return []


def storm(seed, windows=(0,), is_hybrid=False, draft_groups=()):
    """Arrivals, aborts, loads, drafts, late masks, cuts and resets on too small a pool. Returns what it exercised."""
    rng = random.Random(seed)
    block_size, num_blocks, sequences = rng.choice([1, 2, 4]), rng.randint(6, 16), rng.randint(1, 6)
    has_groups, chunk_blocks = windows != (0,), rng.randint(1, 5)
    has_store = rng.random() < 0.6
    num_blocks += has_groups * len(windows) * rng.randint(0, 12)
    build = partial(Simulation, num_blocks, windows=windows, run_blocks=chunk_blocks if has_store else 1)
    if is_hybrid:
        state_blocks = rng.randint(1, 6)
        num_blocks += state_blocks * rng.choice([0, 1, 2, 4, 8, 24]) + (num_blocks <= state_blocks) * state_blocks
        build = partial(HybridSimulation, num_blocks, state_blocks, chunk_blocks, interval=rng.choice([4, 256]))
    simulation = build(
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=rng.random() < 0.8,
        rows=rng.choice([6, 16, 64]),
        sequences=sequences,
        logit_rows=sequences + rng.randint(0, 3),
        block_size=block_size,
    )
    scheduler, capacity, offload = simulation.scheduler, min(simulation.cache.longest_sequence(64), 64), None
    if is_hybrid:
        capacity = min(capacity, rng.choice([12, 24, 40]))
    if has_store and is_hybrid:
        offload = SnapshotOffload(simulation, rng.randint(1, 3), rng.choice([1, 0.9, 0.6]), seed)
    elif has_store and has_groups:
        stores = rng.randint(1, 3), rng.choice([1, 0.9, 0.6]), rng.random() < 0.3
        offload = WindowOffload(simulation, *stores, seed, draft_groups)
    elif has_store:
        offload = SlowOffload(simulation, chunk_blocks, tails=rng.random() < 0.6)
    if rng.random() < 0.6:
        scheduler._drafter = Oracle(partial(expected_tokens, stops=False), seed)
    if rng.random() < 0.4:
        scheduler._prefill_limiter = Stingy(rng)
    stems = [[rng.randrange(VOCABULARY) for _ in range(capacity)] for _ in range(3)]
    added, aborted = [], set()

    for _ in range(400):
        move = rng.random()
        if draft_groups and offload and offload.scatters and rng.random() < 0.1:
            offload.drop_draft_model()
        if move < 0.1:
            prompt = rng.choice(stems)[: rng.randint(1, rng.choice([min(3, capacity), capacity]))]
            prompt[-1] = rng.choice([prompt[-1], 1])
            sequence = simulation.add(
                prompt,
                max_tokens := rng.randint(1, capacity - len(prompt) + 1),
                min_tokens=rng.choice([0, rng.randint(0, max_tokens)]),
                priority=rng.randint(0, 1),
                cache_salt=rng.choice([None, None, "other"]),
                ignore_eos=rng.random() < 0.6,
                prompt_logprobs=0 if rng.random() < 0.15 else None,
                skip_reading_prefix_cache=rng.random() < 0.05,
                skip_writing_prefix_cache=rng.random() < 0.05,
                repetition_penalty=1.5 if rng.random() < 0.1 else 1,
                guide=SlowGuide(rng) if rng.random() < 0.15 else None,
            )
            added.append(sequence)
            if is_hybrid:
                added += variants(simulation, sequence, rng)
        elif move < 0.13 and added:
            victim = rng.choice(scheduler.running if scheduler.running and rng.random() < 0.5 else added)
            if victim.state is not State.FINISHED:
                scheduler.finish(victim)
                aborted.add(victim)
        elif move < 0.14:
            scheduler.reset_prefix_cache(preempt=rng.random() < 0.5)
        elif move < 0.145 and is_hybrid:
            scheduler.erase("other", [sequence for sequence in added if sequence.state is not State.FINISHED])
        elif move < 0.25 and offload and offload.offers:
            race = rng.choice(list(offload.offers))
            for span in rng.sample(
                offload.offers[race], min(len(offload.offers[race]), 1 + 4 * has_groups + 12 * is_hybrid)
            ):
                offload.arrive(race, span)
        elif move < 0.33 and offload and offload.scatters:
            offload.settle(rng.randrange(len(offload.scatters)), sound=rng.random() < 0.8)
        elif move < 0.37 and offload:
            offload.now += 0.02
        elif move < 0.42 and (late := late_guides(added)):
            rng.choice(late).arrive()
        elif move < 0.7:
            simulation.plan()
        elif simulation.in_flight:
            simulation.complete()
        simulation.check_writers()
        simulation.spoils_drafts = rng.random() < 0.05

    simulation.run()
    for _ in range(1000):
        if not ((late := late_guides(added)) or (offload and (offload.offers or offload.scatters))):
            break
        late[0].arrive() if late else offload.settle() if offload.scatters else offload.deliver()
        if offload:
            offload.offers = dict(rng.sample(list(offload.offers.items()), len(offload.offers)))
        simulation.run()

    for orphan in [sequence for sequence in added if sequence.state is State.NEW]:  # its first answer was aborted
        scheduler.finish(orphan)
        aborted.add(orphan)
    aborted |= simulation.failed
    for sequence in added:
        assert sequence.state is State.FINISHED
        assert not sequence.guide or sequence.guide.is_closed
        expected = expected_tokens(sequence)
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in aborted else expected)
        assert sequence.local_tokens + sequence.remote_tokens < sequence.prompt_length
        if sequence.params.prompt_logprobs is not None and sequence not in aborted:
            assert [score.token for score in sequence.prompt_logprobs] == expected[1 : sequence.prompt_length]
    assert (scheduler.running, scheduler.num_waiting, simulation.pool.held) == ([], 0, 0)
    assert sorted(simulation.pool.take(num_blocks)) == list(range(num_blocks))
    return {
        "preemptions": scheduler.preemptions,
        "aborts": len(aborted),
        "accepted drafts": simulation.accepted,
        "rejected drafts": simulation.rejected,
        "deferred rows": simulation.deferred,
        "deferred drafts": simulation.deferred_drafts,
        "local hits": sum(sequence.local_tokens > 0 for sequence in added),
        "offload hits": sum(sequence.remote_tokens > 0 for sequence in added),
        "pending rows": sum(planned.tokens[0] == PENDING_TOKEN for step in simulation.history for planned in step),
    } | (simulation.exercised() if is_hybrid else {})
