"""What the sanitizers are shown: the real model's steps, and faults that they must catch."""

import copy
from array import array
from functools import partial

import torch

from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.kvcache.paged import PagedKV
from asyncllm.lora.stacks import AdapterStacks
from asyncllm.lora.targets import AdapterWeights
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.batch import Span, StepLimits
from asyncllm.ops.cpu.abi import OP_STRUCTS, encode_op
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.library import Counts, OpArray
from asyncllm.ops.cpu.matrix_fields import matrix_fields
from asyncllm.ops.formats.packed import PACKED
from asyncllm.ops.formats.plain import PlainPanels
from asyncllm.ops.kernels import MAX_KEY_SIZE, MAX_TAPS, SILU
from asyncllm.ops.operands import Matrix
from asyncllm.ops.pool import DevicePool
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.messages import PENDING_TOKEN, SampleSpec, SequenceInput
from asyncllm.worker.runner import Runner
from tests.ops import contract, contract_attention, contract_experts, contract_recurrent, contract_scaled_kv
from tests.ops.encodings import ENCODINGS, quantized_matrix
from tests.ops.states import ConvLayer, DeltaLayer, DeltaNet, Rows, States
from tests.ops.steps import Model, Sequences, matrix, poisoned, randn, unaligned, weights
from tests.tiny_models import write_tiny_llama

# No size is a multiple of a vector, so every loop ends on a ragged edge.
AWKWARD = {
    "vocab_size": 1043,
    "hidden_size": 39,
    "intermediate_size": 75,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 34,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
ROWS, CONTEXT, BLOCKS = 201, 272, 26
# The longest sequence fills its context and the pool's last block, and crosses into a second segment of attention.
LONG, SHORT, LOADED = (array("i", blocks) for blocks in ([*range(15, -1, -1), 25], [17, 19], [20, 18, 16]))
SPARE = [21, 22]
RANKS = [21, 3]  # of the adapters in the slots

GREEDY = SampleSpec.of(SamplingParams(temperature=0), 0)
FILTERED = SampleSpec.of(SamplingParams(temperature=1.5, top_k=700, top_p=0.9, min_p=1e-4, logprobs=2), 1)
PLAIN = SampleSpec.of(SamplingParams(), 2**64 - 1)


class DumpedOps(CpuOps):
    def __init__(self, kernels, dtype, bypass):
        super().__init__(dtype, threads=1)
        self.kernels.close()
        self.kernels = kernels
        self.pool, self.host_pool = DevicePool(bypass=bypass), DevicePool(bypass=bypass)

    def fill_matrix(self, matrix, first_row, rows):
        super().fill_matrix(matrix, first_row, unaligned(rows))

    def fill_quantized(self, matrix, first_row, rows):
        super().fill_quantized(matrix, first_row, rows._replace(data=unaligned(rows.data)))


class Steps:
    """A pooled lane has one recording. A bypassed one records for each size of step, so that no buffer has slack."""

    def __init__(self, model, adapters, kv):
        self._model, self._adapters, self._kv, self._executor, self._limits = model, adapters, kv, None, None

    def run(self, *inputs):
        counts = (
            sum(len(one.tokens) for one in inputs),
            len(inputs),
            sum(one.logit_rows for one in inputs),
        )
        limits = StepLimits(*(counts if self._model.ops.pool.bypass else (ROWS, 4, 12)), CONTEXT, 16)
        if self._limits != limits:
            self.stop()
            make_runner = partial(Runner, self._model, self._adapters, copy.copy(self._kv), limits)
            self._executor, self._limits = ThreadExecutor(self._model.ops, make_runner), limits
        results = self._executor.submit(inputs).result().results
        assert not any(result.error for result in results), results

    def stop(self):
        if self._executor:
            self._executor.stop()


def prompt(sequence, start, end, blocks, sample=None, scored=(), **fields):
    tokens = [AWKWARD["vocab_size"] - 1 - 37 * position % 1000 for position in range(start, end)]
    return SequenceInput(sequence, tokens, start, blocks, sample, scored, prompt_top=1, **fields)


def load_adapters(model, loader):
    """The first is on every module, and the second on every other one."""
    adapters = AdapterStacks(model, loader, len(RANKS), max(RANKS), ROWS)
    for slot, rank in enumerate(RANKS):
        targets = list(adapters.targets.modules.items())[:: slot + 1]
        halves = {
            name: (weights(model.ops, seed, rank, target.inputs), weights(model.ops, seed, target.outputs, rank))
            for seed, (name, target) in enumerate(targets)
        }
        adapters.fill(slot, AdapterWeights(halves, {}))
    return adapters


def model_steps(kernels, folder, dtype, bypass):
    ops = DumpedOps(kernels, dtype, bypass)
    config = ModelConfig.read(write_tiny_llama(folder, dtype=dtype, **AWKWARD))
    loader = Loader(Checkpoint(folder), ops, CONTEXT)
    model = Decoder(ModelSpec(config), loader)
    adapters = load_adapters(model, loader)
    kv = PagedKV(ops, ModelSpec(config).kv_layout(16, dtype), BLOCKS)
    chunks = [kv.take_buffer(2 * 16 * kv.layout.token_bytes) for _ in range(2)]
    steps = Steps(model, adapters, kv)
    kernels.overlap = True
    try:
        steps.run(prompt(0, 0, 201, LONG))
        kv.gather(LONG[:2], chunks[0])
        steps.run(prompt(1, 0, 5, SHORT, FILTERED, scored=[1, 2, 3, 4]), prompt(0, 201, 250, LONG))
        kv.scatter(LOADED[:2], chunks[0])
        kv.gather(LONG[2:4], chunks[1])
        steps.run(prompt(0, 250, 269, LONG, PLAIN), prompt(1, 5, 6, SHORT, GREEDY))
        kv.scatter([-1, SPARE[0]], chunks[1])
        last = [prompt(2, 32, 33, LOADED, GREEDY), prompt(0, 269, 270, LONG, FILTERED), prompt(1, 6, 7, SHORT, PLAIN)]
        steps.run(*last)
        kv.gather(SPARE, chunks[0])
        steps.run(*(one._replace(tokens=[PENDING_TOKEN], start=one.start + 1) for one in last))
        steps.run(prompt(0, 271, 272, LONG, FILTERED))

        # Adapters beside the base model, then guesses to be checked, up to the context's last position.
        kv.gather(LONG[:2], chunks[1])
        adapted = prompt(1, 7, 29, SHORT, PLAIN, adapter_slot=0), prompt(2, 34, 37, LOADED, GREEDY, adapter_slot=1)
        steps.run(adapted[0], prompt(0, 263, 264, LONG, GREEDY), adapted[1])
        kv.scatter(SPARE, chunks[1])
        guessed = prompt(0, 264, 272, LONG, FILTERED, drafted=7)
        steps.run(prompt(1, 29, 32, SHORT, GREEDY, adapter_slot=0, drafted=2), guessed)
        steps.run(guessed)
    finally:
        steps.stop()

    # What this model does not use.
    kernels.overlap = False
    contract.shrink(ops, 5, 39)
    contract.lookup(ops, 21)
    contract.expand(ops, 21, 41, 41, 0, add=False, slots=contract.PREFILL_SLOTS)
    contract.expand(ops, 5, 41, 50, 17, add=True)
    contract.mixed_attention(ops, window=21, padding=2, heads=2, head_size=32, block_size=32)
    contract.mixed_attention(ops, cap=2, heads=2, head_size=34, rotated=18)
    contract.family_ops(ops, width=39, head_size=34)
    int8_steps = [[(0, 0, 29, 7), (1, 0, 2, 2)], [(0, 29, 30, 1)], [(1, 2, 3, 1), (0, 30, 31, 1)]]
    Model(ops, [31, 3], hidden=39, mlp=75, vocab=171, head_size=34, format_name="int8").run(int8_steps)
    quantized_matrices(ops, row_counts=(1, 3, 29))
    contract.linear(ops, randn(0, 529, 39), matrix(ops, 1, 17, 39, format_name="q4_k"))  # more rows than two tiles have
    scaled_kv(ops)
    experts(ops)
    recurrent_layers(ops)
    contract_attention.with_sinks(ops, window=21, heads=2, kv_heads=1, head_size=18)
    for window in (0, 21):
        contract_attention.bidirectional(ops, window, parts=[(1, 0, 33), (2, 0, 19)])
    contract_attention.latent(ops, heads=2, size=38, rotary=6)
    contract_attention.row_ops(ops, width=36, run=12)
    on_matrices = {"pack", "repack", "embed", "linear", "grouped_linear"}
    for weight_format in ops.formats:  # as the last part of a fused matrix of mixed formats
        for rows in (2, 29):
            ops.linear(randn(0, rows, 39), matrix(ops, 1, 37, 39, False, weight_format.name), randn(2, rows, 42), 5)
    every_kernel = {(kind, None) for kind in OP_STRUCTS.keys() - on_matrices}
    every_kernel |= {(kind, weight_format.name) for kind in on_matrices - {"repack"} for weight_format in ops.formats}
    every_kernel |= {(kind, PACKED) for kind in on_matrices - {"pack"}}
    assert kernels.kinds == every_kernel, f"never run: {every_kernel - kernels.kinds}"


def scaled_kv(ops):
    """Ragged heads over two segments, read in place by few queries and from a copy by many; then latents."""
    for kv_dtype in contract_scaled_kv.KV_DTYPES.values():
        sequences = Sequences(ops, [270], heads=1, kv_heads=1, head_size=34, rotated=18, kv_dtype=kv_dtype)
        sequences.write([(0, 0, 270)])
        for rows in (*range(1, 8), 40):
            contract_scaled_kv.attend(sequences, [(0, 270 - rows, 270)], window=rows % 2 * 21, cap=rows % 3)
        sequences.read()
        latents = Sequences(ops, [20], heads=0, kv_heads=1, head_size=22, rotated=6, kv_dtype=kv_dtype)
        latents.write([(0, 0, 20)])
        contract_scaled_kv.attend_latent(latents, [(0, 17, 20)], heads=2, size=38)


def experts(ops):
    """One matrix gets more choices than a tile has room for, and one gets none."""
    for router in contract_experts.ROUTERS.values():
        contract_experts.route(ops, randn(0, 9, 72), router)
    for name, rows in [("plain", 131), ("int8", 2), ("awq", 5)]:
        matrices = contract_experts.stack(ops, 0, 4, 37, 39, name, bias=True, shuffled=True)
        choices = contract_experts.skewed_choices(ops, rows, 2, 4)
        contract_experts.grouped(ops, randn(0, rows, 39), matrices, choices, 2 * rows, margin=3)
        contract_experts.grouped(ops, randn(0, 8, 39), matrices, None, 8)
    contract_experts.added(ops, 5, 3, 39, add=True)
    contract_experts.slots_by_choice(ops, [[4, 0], [1, 2], [3, 1]])
    steps = [[(0, 0, 9, 7)], [(0, 9, 10, 1)]]
    contract_experts.ModelWithExperts(ops, [10], hidden=39, mlp=21, vocab=51, head_size=6).run(steps)


def recurrent_layers(ops):
    """Threads write parts of states that share pages. The most taps and the longest keys fill the kernels' stacks."""
    steps = [
        [Rows(0, 0, 3, None, 0), Rows(1, 0, 1, None, 1)],
        [Rows(1, 1, 2, 1, 1), Rows(0, 3, 6, 0, 2, ((4, 3),))],
    ]
    for layer in (ConvLayer(MAX_TAPS, 531, True, True), DeltaLayer(1, 1, MAX_KEY_SIZE, 17, spare=1)):
        states = States(ops, layer, page_floats=1021, offset=1019, tables=4)
        for padding, step in enumerate(steps):
            states.run(step, padding)
    DeltaNet(ops, DeltaLayer(1, 3, 5, 37), page_floats=1021, offset=1019, tables=4).run(steps)
    contract_recurrent.gated(ops, "sigmoid", width=57, gates=19, first=3)


def quantized_matrices(ops, row_counts):
    """Every encoding, with a short last block, group and panel, as the last part of a fused matrix."""
    sequences = Sequences(ops, [3], heads=1, kv_heads=1, head_size=2)
    batch = sequences.buffer.load([Span([0, 17, 20], 0, sequences.tables[0], 0)])
    for seed, encoding in enumerate(ENCODINGS.values()):
        weight = quantized_matrix(ops, encoding, seed, 21, 291, bias=seed % 2, shuffled=seed % 3 == 0)
        ops.embed(batch, weight, poisoned(ops, 3, 291))
        for rows in row_counts:
            ops.linear(randn(seed, rows, 291), weight, randn(0, rows, 26), 5)


# The faults are only described to the replay: this process never runs them.


def plant(kernels, kind, beside=False, **fields):
    kernels.describe(OpArray(encode_op(kind, torch.bfloat16, "all", fields)), Counts(1), beside)


def plant_gated_silu(kernels, gate_up, out, beside=False):
    plant(kernels, "activate", beside, x=gate_up, width=32, gated=True, **SILU._asdict(), out=out)


def overrun(kernels):
    plant_gated_silu(kernels, torch.zeros(64), torch.zeros(31))


def misaligned_weights(kernels):
    token, panel = torch.zeros(1, dtype=torch.int32), unaligned(torch.zeros(4, 16, dtype=torch.bfloat16))
    table = matrix_fields(Matrix(panel, 16, 4, PlainPanels(panel.dtype)))
    plant(kernels, "embed", tokens=token, sampled=token, table=table, scale=1, out=torch.zeros(4))


def race(kernels):
    gate_up, out = torch.zeros(64), torch.zeros(32)
    for beside in (True, False):
        plant_gated_silu(kernels, gate_up, out, beside)


def wrong_result(kernels):
    plant_gated_silu(kernels, torch.ones(64), torch.zeros(32))
