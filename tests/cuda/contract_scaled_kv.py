"""What the common contract leaves out of the CUDA kernels' paths for 8-bit KV. It runs on the host, and on a GPU."""

import pytest
import torch

from asyncllm.ops.formats.scaled_kv import decode
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops.contract import check
from tests.ops.contract_scaled_kv import KV_DTYPES, attend_latent
from tests.ops.steps import Sequences, assert_same_bits, kv_poison, read_kv, write_kv

each_dtype = pytest.mark.parametrize("kv_dtype", KV_DTYPES.values(), ids=KV_DTYPES)


class CudaScaledKVContract:
    @pytest.mark.parametrize(
        ("name", "head_size", "rotated"), [("int8", 64, 64), ("fp8", 64, 32), ("int8", 80, 32), ("fp8", 288, 288)]
    )
    def test_the_codes_and_scales_are_those_of_the_reference(self, ops, name, head_size, rotated):
        """The larger heads are turned in groups of 16, and give a lane two packs."""

        def write(own):
            sequences = Sequences(own, [20], 1, 3, head_size, rotated=rotated, kv_dtype=KV_DTYPES[name])
            _, qkv = sequences.write([(0, 0, 20)], padding=1)
            return qkv[:, :head_size].to(ops.dtype), sequences.read()

        reference = ReferenceOps(ops.dtype)
        reference.activation_dtype = ops.dtype
        for pair in zip(write(ops), write(reference), strict=True):
            assert_same_bits(*pair)

    @each_dtype
    def test_every_code_is_read_as_its_value(self, ops, kv_dtype):
        """With a single key, attention gives that token's value. The two codes that stand for NaN are never written."""
        sequences = Sequences(ops, [1], heads=8, kv_heads=8, head_size=32, kv_dtype=kv_dtype)
        batch, qkv = sequences.write([(0, 0, 1)])
        chunk, codes = read_kv(ops, sequences.kv, sequences.tables[0]), torch.arange(256)
        chunk.view(torch.uint8)[1, 1, 0, :256] = codes.where(codes % 128 != 127, 0)
        write_kv(ops, sequences.kv, sequences.tables[0], chunk)
        values, expected = sequences.attend_written(batch, qkv).cpu().view(8, 32), decode(chunk[1, 1, 0], 8, 32)
        assert ((values - expected).norm(dim=1) < 2 * torch.finfo(ops.dtype).eps * expected.norm(dim=1)).all()

    @pytest.mark.parametrize("rows", [2, 40])
    def test_a_latent_that_begins_within_a_turned_group(self, ops, rows):
        def compute(ops):
            sequences = Sequences(ops, [rows], heads=0, kv_heads=1, head_size=64, rotated=16, kv_dtype=torch.int8)
            sequences.write([(0, 0, rows)])
            return attend_latent(sequences, [(0, 0, rows)], heads=2, size=112)

        check(ops, compute, ops.dtype)

    @pytest.mark.parametrize("kv_dtype", [None, torch.int8])
    def test_caches_whose_widths_have_no_common_multiple_share_a_pool_without_padding(self, ops, kv_dtype):
        """The other cache has the blocks on both sides, and must keep them as they are."""
        alone, sharing = (Sequences(ops, [20], 1, 1, 64, kv_dtype=kv_dtype) for _ in range(2))
        wider = KVLayout(1, 13, 16, 16, alone.layout.dtype)
        other, sharing.kv = ops.new_shared_kv([wider, alone.layout], len(alone.all_blocks))
        assert other.data.untyped_storage().nbytes() == len(alone.all_blocks) * 16 * wider.token_bytes
        blocks = [block * other.spacing for block in alone.all_blocks if block not in alone.tables[0]]
        write_kv(ops, sharing.kv, alone.all_blocks, kv_poison(alone.layout))
        write_kv(ops, other, blocks, torch.tensor(3))
        assert_same_bits(sharing.attend([(0, 0, 20)]), alone.attend([(0, 0, 20)]))
        assert_same_bits(*(read_kv(ops, one.kv, alone.tables[0]) for one in (sharing, alone)))
        assert (read_kv(ops, other, blocks) == 3).all()
