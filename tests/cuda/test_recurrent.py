"""What the back end does around the recurrent kernels: the check at start, refusals, graphs and streams."""

import contextlib
import shutil
from functools import partial
from unittest.mock import patch

import pytest

from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.selftest.check import failing_checks
from asyncllm.ops.selftest.usage import checks_for
from tests.cuda.host import HostRuntime
from tests.ops.contract_recurrent import LAYERS, PROMPTS
from tests.ops.states import ConvLayer, DeltaLayer, DeltaNet, Rows, States, read_pages, write_pages


def checks_of(ops, *layers):
    pools = [States(ops, layer) for layer in layers]
    return checks_for(ops, lambda: [states.run(PROMPTS) for states in pools])


def test_a_model_is_checked_in_its_own_shapes_and_for_copies_of_pages(make_ops):
    ops = make_ops()
    (_, conv), (_, delta), *copies = checks = checks_of(ops, LAYERS["gated conv"], LAYERS["delta"])
    assert (conv.recurrent.taps, conv.recurrent.is_gated, conv.beyond_llama) == (3, True, True)
    assert delta.recurrent[:4] == (2, 4, 32, 48)
    assert [name for name, _ in copies] == ["scatter_pages", "gather_pages"]
    assert list(failing_checks(ops, checks)) == []


def test_the_check_finds_faults_that_show_only_in_a_copy_or_a_page(make_ops, tmp_path):
    kernels = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels")
    for file, right, wrong in [
        ("short_conv.cu", "save(copy);", ""),
        ("gated_delta.cu", "row.copy = fetched.copy", "row.copy = kNone"),
        ("pages.cu", "i < page_floats", "i + 1 < page_floats"),
    ]:
        (kernels / file).write_text((kernels / file).read_text().replace(right, wrong))
    ops = make_ops(runtime=HostRuntime(kernels))
    faults = dict(failing_checks(ops, checks_of(ops, LAYERS["conv"], DeltaLayer(1, 1, 8, 8))))
    assert list(faults) == ["short_conv", "gated_delta", "scatter_pages", "gather_pages"]
    assert all(fault.startswith("relative error") for fault in faults.values())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (ConvLayer(9, 8), "up to 8 taps, not 9"),
        (ConvLayer(4, 12), "convolution's width of 12"),
        (DeltaLayer(1, 1, 264, 8), "up to 256 elements, not 264"),
        (DeltaLayer(1, 1, 12, 8), "key size of 12"),
        (DeltaLayer(1, 2, 8, 12), "value size of 12"),
    ],
)
def test_what_the_kernels_cannot_serve_is_refused(make_ops, layer, message):
    ops = make_ops()
    with patch.object(ops.runtime, "launch"), pytest.raises(UnsupportedError, match=rf"{message}.*--backend reference"):
        States(ops, layer).run(PROMPTS)


@pytest.mark.usefixtures("no_checks")
def test_a_decode_step_that_writes_a_copy_is_replayed_and_allocates_nothing(make_ops):
    ops = make_ops()
    model, counts = DeltaNet(ops, LAYERS["delta"]), ops.runtime.counts
    model.states.buffer.limits = model.states.buffer.limits._replace(rows=4)
    span = partial(model.states.span, logit_rows=1)
    with contextlib.closing(ops.record(model.forward, model.states.buffer)) as program:
        program.run([span(Rows(0, 0, 1, None, 0))])
        allocations = counts["allocations"]
        program.run([span(Rows(0, 1, 2, 0, 1, ((2, 2),)))])
    assert (counts["replays"], counts["allocations"], counts["allocations in a capture"]) == (2, allocations, 0)
    assert model.states.written().equal(model.states.mask(0, 1, 2))


def test_a_convolution_over_decoding_rows_is_one_launch(make_ops):
    ops = make_ops()
    states = States(ops, LAYERS["conv"])
    with patch.object(ops.runtime, "launch") as launch:
        states.run([Rows(own, 0, 1, None, own) for own in range(5)], padding=5)
    assert launch.call_count == 1


def test_pages_are_copied_on_the_copy_streams(make_ops, monkeypatch):
    ops, events = make_ops(), []

    @contextlib.contextmanager
    def on_copy_stream(direction):
        events.append(direction)
        yield
        events.append("left")

    monkeypatch.setattr(ops.runtime, "on_copy_stream", on_copy_stream)
    monkeypatch.setattr(ops.runtime, "launch", lambda kernel, *_: events.append(kernel))
    pool = States(ops, LAYERS["conv"]).pool
    write_pages(ops, pool, [1], read_pages(ops, pool, [0]))
    assert events == ["gather", "pages.gather_pages", "left", "scatter", "pages.scatter_pages", "left"]
