"""`asyncllm doctor`: are this machine's kernels right, and how fast are they?"""

import platform
from collections.abc import Iterable
from contextlib import closing
from typing import Annotated, Any

import typer


def doctor(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    timing: Annotated[bool, typer.Option(help="Also time each kernel.")] = True,
) -> None:
    """Check each kernel against the reference, and time it beside the device's bandwidth."""
    import torch

    from asyncllm.ops.errors import UnsupportedError
    from asyncllm.ops.formats.scaled_kv import SCALED_KV_FORMATS
    from asyncllm.ops.operands import KVLayout
    from asyncllm.ops.select import select_device, select_dtype, select_ops
    from asyncllm.ops.selftest.check import failing_ops, failing_quantized_ops
    from asyncllm.ops.selftest.encodings import COMMON_ENCODINGS, ENCODINGS
    from asyncllm.ops.selftest.timing import measure_bandwidth, measure_kernel
    from asyncllm.ops.selftest.trials import KV_OP_NAMES, OP_NAMES, QUANTIZED_OP_NAMES

    try:
        chosen = select_device(device)
        ops = select_ops("auto", chosen, select_dtype(dtype, "bfloat16", chosen))
    except UnsupportedError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error

    with closing(ops):
        hardware = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else platform.machine()
        typer.echo(f"Device    {chosen} ({hardware})\nBack end  {ops.name}, {ops.dtype}, torch {torch.__version__}")
        layout = KVLayout(2, 2, 128, 16, ops.dtype)
        faults = dict(failing_ops(ops, layout, heads=8, beyond_llama=True))
        bandwidth = measure_bandwidth(ops) if timing else None
        if bandwidth:
            memory, to_host, from_host = (f"{rate / 1e9:,.1f} GB/s" for rate in bandwidth)
            typer.echo(f"Copies    {memory} read and written; {to_host} to and {from_host} from a chunk buffer")
        typer.echo()

        def report(label: str, fault: str | None, name: str, **formats: Any) -> None:
            line = f"{label:18}{f'FAILED: {fault}' if fault else 'ok'}"
            if bandwidth and not fault:
                seconds, nbytes = measure_kernel(ops, name, **formats)
                rate = nbytes / seconds
                line += (
                    f"{seconds * 1e6:10,.0f} us{rate / 1e9:10,.1f} GB/s{rate / bandwidth.bounding(name):7.0%} of a copy"
                )
            typer.echo(line)

        def gather(subject: str, failing: Iterable[tuple[str, str]]) -> str | None:
            """The faults of several ops, for one line of the report."""
            if own := [f"{op}: {fault}" for op, fault in failing]:
                faults[subject] = "; ".join(own)
            return faults.get(subject)

        for name in OP_NAMES:
            report(name, faults.get(name), name)
        for name in COMMON_ENCODINGS:
            failing = failing_quantized_ops(ops, ENCODINGS[name], (*QUANTIZED_OP_NAMES, "grouped_linear"))
            report(f"linear, {name}", gather(name, failing), "linear", encoding=ENCODINGS[name])
        for kv_dtype, name in SCALED_KV_FORMATS.items():
            failing = failing_ops(ops, layout._replace(dtype=kv_dtype), heads=8, names=KV_OP_NAMES)
            report(f"attention, {name}", gather(f"{name} KV", failing), "attention", kv_dtype=kv_dtype)
    if faults:
        raise typer.Exit(1)
