"""`asyncllm doctor`: are this machine's kernels right, and how fast are they?"""

import platform
from contextlib import closing
from typing import Annotated

import typer


def doctor(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    timing: Annotated[bool, typer.Option(help="Also time each kernel.")] = True,
) -> None:
    """Check each kernel against the reference, and time it beside the device's bandwidth."""
    import torch

    from asyncllm.ops.errors import UnsupportedError
    from asyncllm.ops.operands import KVLayout
    from asyncllm.ops.select import select_device, select_dtype, select_ops
    from asyncllm.ops.selftest.check import failing_ops
    from asyncllm.ops.selftest.timing import measure_bandwidth, measure_kernel
    from asyncllm.ops.selftest.trials import OP_NAMES

    try:
        chosen = select_device(device)
        ops = select_ops("auto", chosen, select_dtype(dtype, "bfloat16", chosen))
    except UnsupportedError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error

    with closing(ops):
        hardware = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else platform.machine()
        typer.echo(f"Device    {chosen} ({hardware})\nBack end  {ops.name}, {ops.dtype}, torch {torch.__version__}")
        faults = dict(failing_ops(ops, KVLayout(2, 2, 128, 16, ops.dtype), heads=8, beyond_llama=True))
        bandwidth = measure_bandwidth(ops) if timing else None
        if bandwidth:
            memory, to_host, from_host = (f"{rate / 1e9:,.1f} GB/s" for rate in bandwidth)
            typer.echo(f"Copies    {memory} read and written; {to_host} to and {from_host} from a chunk buffer")
        typer.echo()
        for name in OP_NAMES:
            line = f"{name:18}{f'FAILED: {faults[name]}' if name in faults else 'ok'}"
            if bandwidth and name not in faults:
                seconds, nbytes = measure_kernel(ops, name)
                rate = nbytes / seconds
                line += (
                    f"{seconds * 1e6:10,.0f} us{rate / 1e9:10,.1f} GB/s{rate / bandwidth.bounding(name):7.0%} of a copy"
                )
            typer.echo(line)
    if faults:
        raise typer.Exit(1)
