"""What the engine needs to know about a device's speed, so that it never has to ask which device it is on."""

from typing import NamedTuple


class DeviceProfile(NamedTuple):
    peak_flops: float  # the fastest that a device of this kind can be; used until a step has been timed
    saturating_rows: int  # a step with fewer rows than this can't reach the device's full speed
    step_rows: int  # the default for `max_num_batched_tokens`
    row_multiple: int  # matrix products are fastest when the number of rows is a multiple of this
    uses_host_memory: bool  # whether weights and KV share the process's own memory


GPU_PROFILE = DeviceProfile(1e15, saturating_rows=512, step_rows=8192, row_multiple=6, uses_host_memory=False)

AVX2_CORE_FLOPS = 110e9


def cpu_profile(cores: int, has_avx512: bool) -> DeviceProfile:
    """A CPU is at full speed well before 512 rows, and a longer step would only delay the running streams."""
    flops = AVX2_CORE_FLOPS * cores * (2 if has_avx512 else 1)
    return DeviceProfile(flops, saturating_rows=12, step_rows=512, row_multiple=6, uses_host_memory=True)
