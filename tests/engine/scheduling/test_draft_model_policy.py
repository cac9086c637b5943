"""When a draft model runs, and how far it guesses, on a timeline where it is right by chance."""

import random
from functools import partial

import pytest

from asyncllm.engine.scheduling.draft_model_proposer import RETRY_STEPS, DraftModelProposer
from asyncllm.engine.scheduling.speculation import LONGEST_DRAFT
from asyncllm.worker.messages import DraftReport, Guess
from tests.engine.scheduling.timeline import Timeline, cpu

LARGE = partial(cpu, floor=0.08, row=0.007)  # about SmolLM2-1.7B on two cores


class DraftedTimeline(Timeline):
    """The draft model takes `share` of the target's time for the same rows, and is as often right as it is sure."""

    def __init__(self, config, share=0.05, confidences=(3, 6, 9, 9), most=LONGEST_DRAFT):
        super().__init__(config, LARGE)
        self.share, self.confidences, self.passes, self.drops = share, confidences, 0, []
        self._rng = random.Random(0)
        slowdown, on_dropped = self.cost_model.draft_slowdown, lambda: self.drops.append(self.now)
        self.scheduler._draft_model = self.proposer = DraftModelProposer(slowdown, self.quotes, 16, most, on_dropped)
        self.scheduler._drafter._proposers.append(self.proposer)

    def beside_step(self, step, results, seconds):
        guesses, followed = {}, []
        for planned, result in zip(step.inputs, results, strict=True):
            if own := planned.for_draft_model:
                tokens = [one.token for one in (result, *result.accepted)]
                if not own.guessing:
                    followed.append(planned._replace(tokens=[*own.backlog, *planned.tokens], sample=None, drafted=0))
                elif tokens != own.guessing.quoted:
                    guesses[planned.sequence_id] = self._guess(planned, planned.start + 1 + len(tokens), own.guessing)
        passes = max(map(len, guesses.values()), default=0)
        one_pass = self.share * LARGE([one._replace(tokens=[0], drafted=0) for one in step.inputs[: len(guesses)]])
        report = DraftReport(passes * one_pass + self.share * LARGE(followed) * bool(followed), guesses, one_pass)
        self.passes += passes
        self.proposer.record(step, results, report, seconds)
        return report.seconds

    def _guess(self, planned, position, plan):
        guesses, chance = [], 1
        while len(guesses) < plan.most and chance >= plan.least_chance:
            confidence, token = self._rng.choice(self.confidences), self._texts[planned.sequence_id][position]
            guesses.append(Guess(token if self._rng.random() < confidence / 10 else 0, confidence))
            position, chance = position + 1, chance * plan.hit_rates[confidence]
        return guesses


def seconds_for(timeline, streams=1, tokens=300):
    """No token occurs twice, so nothing can be quoted."""
    for _ in range(streams):
        timeline.add(list(range(1, 40)), list(range(100, 100 + tokens)))
    return timeline.run()


def speedup(config, timeline, **options):
    return seconds_for(Timeline(config, LARGE), **options) / seconds_for(timeline, **options)


def test_a_good_draft_model_doubles_one_stream(config):
    assert speedup(config, DraftedTimeline(config)) > 2


def test_it_guesses_further_where_it_is_sure_and_keeps_to_the_cap(config):
    def longest(**options):
        seconds_for(timeline := DraftedTimeline(config, **options))
        return max(inputs[0].drafted for inputs in timeline.steps[20:])

    assert longest(confidences=[9]) > longest(confidences=[5]) + 3
    assert longest(confidences=[9], most=3) == 3


def test_it_only_follows_when_the_batch_keeps_the_device_busy(config):
    timeline = DraftedTimeline(config)
    assert speedup(config, timeline, streams=16) > 0.95
    assert not any(
        one.for_draft_model and one.for_draft_model.guessing for inputs in timeline.steps[:280] for one in inputs
    )


def test_a_useless_draft_model_costs_little_and_is_tried_again(config):
    timeline = DraftedTimeline(config, confidences=[0])
    assert speedup(config, timeline, tokens=1000) > 0.98
    timeline.confidences = [9]
    assert speedup(config, timeline, tokens=10 * RETRY_STEPS) > 2
    assert not timeline.drops


def test_a_slow_draft_model_is_dropped_once(config, caplog):
    timeline = DraftedTimeline(config, share=0.9)
    seconds_for(timeline, tokens=6 * RETRY_STEPS)
    assert len(timeline.drops) == caplog.text.count("choose a smaller one") == 1
    assert speedup(config, timeline) == pytest.approx(1, abs=0.01)


def test_a_moment_of_slowness_does_not_drop_it(config):
    timeline = DraftedTimeline(config)
    timeline.add(list(range(1, 40)), list(range(100, 600)))
    for timeline.share, steps in ((0.05, 30), (5, 20), (0.05, 2 * RETRY_STEPS)):
        timeline.run(steps)
    assert not timeline.drops
    assert speedup(config, timeline) > 2


def test_it_rests_while_a_quote_goes_on(config):
    timeline = DraftedTimeline(config)
    timeline.add(text := list(range(1, 400)), text)
    timeline.run()
    assert len(timeline.steps) < 50
    assert timeline.passes < 20


def test_blocks_that_were_taken_for_guessing_are_given_back(config):
    """Even if no step checks the guesses, so that they can't be the cause of a preemption."""
    timeline = DraftedTimeline(config, confidences=[9])
    timeline.scheduler._drafter._proposers.remove(timeline.proposer)
    timeline.add(list(range(1, 40)), list(range(100, 200)))
    timeline.run(8)
    for _ in range(40):
        timeline.run(1)
        (sequence,) = timeline.scheduler.running
        assert sequence.steps_in_flight or sequence.tables.capacity < sequence.computed + 16
    assert timeline.passes > 40
