"""The oracle for the reference back end: each op a row at a time in float64, by torch's own layers where it has one.

It shares no code with the reference, and keeps its KV and adapters in other forms.
"""

import numpy as np
import torch
from torch.nn import functional

from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.plain import PlainRows
from asyncllm.ops.kernels import ACTIVATIONS, NO_TOKEN, SAMPLE_SETTINGS, SILU, Activation
from asyncllm.ops.operands import KVCache
from asyncllm.ops.pool import DevicePool

FUNCTIONS = {
    ACTIVATIONS["silu"]: functional.silu,
    ACTIVATIONS["gelu"]: lambda x: functional.gelu(x, approximate="tanh"),
    ACTIVATIONS["gelu_erf"]: functional.gelu,
    Activation(1.702, 0): lambda x: x * (1.702 * x).sigmoid(),
}


def splitmix64(state):
    """The generator as its authors define it: the state steps, and each output is a mix of it."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        yield mixed(state)


def mixed(word):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        word = (word ^ (word >> shift)) * factor % 2**64
    return word


def tokens_of(batch):
    return [token if token >= 0 else max(int(batch.sampled[~token]), 0) for token in batch.tokens.tolist()]


def adapter_rows(stack, slots):
    """Each row that has an adapter, with that adapter's two matrices."""
    for row, slot in enumerate(slots.tolist()):
        if 0 <= slot < stack.slots and (rank := int(stack.ranks[slot])):
            a = stack.a[slot, : rank * stack.inputs].reshape(rank, stack.inputs)
            b = stack.b[slot, : stack.outputs * rank].reshape(stack.outputs, rank)
            yield row, a.double(), b.double()


def kept_probabilities(logits, setting):
    """Each filter sees what the one before it left, and keeps or drops equal tokens together."""
    chances = (logits.double() / float(setting["temperature"])).softmax(0).numpy()
    chances[chances < float(setting["min_p"]) * chances.max()] = 0
    if setting["top_k"] > 0:
        chances[(chances[None] > chances[:, None]).sum(1) >= setting["top_k"]] = 0
    chances /= chances.sum()
    if setting["top_p"] < 1:
        chances[((chances[None] > chances[:, None]) * chances).sum(1) >= setting["top_p"]] = 0
    return chances / chances.sum()


def turn(heads, rope_row):
    """In place. A rotation is a product of complex numbers."""
    pairs, angles = len(rope_row) // 2, rope_row.double()
    turned = (heads[:, :pairs] + 1j * heads[:, pairs : 2 * pairs]) * (angles[:pairs] + 1j * angles[pairs:])
    heads[:, :pairs], heads[:, pairs : 2 * pairs] = turned.real, turned.imag


def hadamard(head_size):
    """An entry's sign is the parity of the bits that its row and column share within their group."""
    group = max(size for size in (1, 2, 4, 8, 16, 32) if head_size % size == 0)
    block = [[(-1) ** (row & column).bit_count() for column in range(group)] for row in range(group)]
    return torch.block_diag(*[torch.tensor(block, dtype=torch.float64)] * (head_size // group))


def scaled_parts(chunk, layout):
    """A chunk of 8-bit KV as its codes' values `[..., heads, head size]`, its scales, and the bytes that pad it."""
    heads, size = layout.kv_heads, layout.head_size
    codes, scales, padding = np.split(chunk.view(torch.uint8).numpy(), [heads * size, heads * (size + 4)], -1)
    if layout.dtype == torch.int8:
        values = codes.view(np.int8).astype(float)
    else:
        exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
        values = np.where(codes < 128, 1, -1) * 2.0 ** (exponent.clip(1) - 7) * (fraction + (exponent > 0))
    scales = torch.from_numpy(scales.copy().view("<f4")).double()
    return torch.from_numpy(values).unflatten(-1, (heads, size)), scales[..., None], torch.from_numpy(padding)


def unscaled(chunk, layout):
    """The keys and values that a chunk of 8-bit KV stands for."""
    codes, scales, _ = scaled_parts(chunk, layout)
    return (codes * scales @ hadamard(layout.head_size).inverse()).flatten(-2)


def histories(batch, kv, layer):
    """Each row, with the keys and values that it could see, as `[positions, 2, heads, head size]`."""
    starts = batch.row_starts.tolist()
    for sequence, table in enumerate(batch.table_starts.tolist()):
        for row in range(starts[sequence], starts[sequence + 1]):
            length = int(batch.positions[row]) + 1 if batch.lengths is None else int(batch.lengths[row])
            blocks = batch.block_tables[table : table + -(-length // kv.layout.block_size)].long()
            yield row, kv.data[blocks, :, layer].flatten(0, 1)[:length].double()


def softplus(x):
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


class Stretch:
    """One layer's floats in any sequence's state."""

    def __init__(self, batch, states, offset, floats):
        self.batch, self.states, self.offset, self.floats = batch, states, offset, floats

    def sequences(self):
        """Each one's rows, its floats before the first, and for each row the tables that get its floats after it."""
        starts, (sources, targets, copies) = self.batch.row_starts.tolist(), (one.tolist() for one in self.batch.states)
        for sequence, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if rows := range(starts[sequence], starts[sequence + 1]):
                before = torch.zeros(self.floats) if source < 0 else self.joined(source)[self.offset :][: self.floats]
                tables = {row: [copies[row]] if copies[row] >= 0 else [] for row in rows}
                tables[rows[-1]].append(target)
                yield slice(rows.start, rows.stop), before.double(), tables

    def blocks(self, table):
        return self.batch.block_tables[table:][: -(-(self.offset + self.floats) // self.states.page_floats)].long()

    def joined(self, table):
        return self.states.data[self.blocks(table), : self.states.page_floats].flatten()

    def write(self, tables, values):
        for table in tables:
            whole = self.joined(table)
            whole[self.offset :][: self.floats] = values.flatten()
            self.states.data[self.blocks(table), : self.states.page_floats] = whole.view(-1, self.states.page_floats)


def chosen_experts(merits, router):
    """Python's sort is stable, so equals stay in the order of their indices."""
    size = len(merits) // router.groups
    groups = [range(first, first + size) for first in range(0, len(merits), size)]
    groups.sort(key=lambda group: -sum(sorted(merits[expert] for expert in group)[-2:]))
    allowed = sorted(expert for group in groups[: router.top_groups] for expert in group)
    return sorted(allowed, key=lambda expert: -merits[expert])[: router.top_k]


class FormulaOps(Ops):
    name = "formulas"
    exact = True
    device = torch.device("cpu")
    activation_dtype = torch.float32
    formats = (PlainRows(torch.float64),)

    def __init__(self, dtype):
        self.dtype, self.pool, self.host_pool = dtype, DevicePool(), DevicePool()

    def allocate(self, dtype, *shape):
        return torch.empty(shape, dtype=dtype)

    def fill_matrix(self, matrix, first_row, rows):
        matrix.data[first_row : first_row + len(rows)] = rows

    def fill_quantized(self, matrix, first_row, rows):
        raise NotImplementedError("the packages that write each format judge its decoding")

    def new_kv(self, layout, blocks):
        shape = (blocks, layout.block_size, layout.layers, 2, layout.kv_heads, layout.head_size)
        return KVCache(torch.empty(shape, dtype=layout.dtype), layout, blocks)

    def embed(self, batch, table, out, scale=1):
        for row, token in enumerate(tokens_of(batch)):
            out[row] = table.data[token] * scale

    def add_norm(self, x, residual, weight, eps, out, bias=None):
        if x is not None:
            residual[:] = residual.double() + x.double()
        if bias is None:
            out[:] = functional.rms_norm(residual.double(), weight.shape, weight.double(), eps)
        else:
            out[:] = functional.layer_norm(residual.double(), weight.shape, weight.double(), bias.double(), eps)

    def head_norm(self, qkv, weight, eps, first_column=0):
        for head, own in zip(qkv[:, first_column:].split(weight.shape[1], 1), weight, strict=False):
            head[:] = functional.rms_norm(head.double(), own.shape, own.double(), eps)

    def linear(self, x, matrix, out, first_column=0):
        columns = out[:, first_column : first_column + matrix.outputs]
        for row, values in enumerate(x.double()):
            columns[row] = (matrix.data * values).sum(1) + (0 if matrix.bias is None else matrix.bias)

    def rope_write_kv(self, batch, qkv, rope, kv, layer):
        _, kv_heads, head_size, block_size, _ = kv.layout
        for row, (position, slot) in enumerate(zip(batch.positions.tolist(), batch.kv_slots.tolist(), strict=True)):
            heads = qkv[row].double().view(-1, head_size)
            queries, keys, values = heads.split([len(heads) - 2 * kv_heads, kv_heads, kv_heads])
            turn(heads[:-kv_heads], rope[position])
            qkv[row, : queries.numel()] = queries.flatten()
            if slot >= 0:
                kv.data[slot // block_size, slot % block_size, layer] = torch.stack([keys, values])

    def rotate(self, batch, x, rope, head_size):
        for row, position in enumerate(batch.positions.tolist()):
            turn(heads := x[row].double().view(-1, head_size), rope[position])
            x[row] = heads.flatten()

    def attention(self, batch, qkv, kv, layer, scale, window, out, cap=0, sinks=None):
        _, kv_heads, head_size, _, _ = kv.layout
        for row, history in histories(batch, kv, layer):
            queries = qkv[row, : out.shape[1]].double().view(-1, head_size)
            position = int(batch.positions[row])
            near = history[max(position + 1 - window, 0) : position + window] if window else history
            for head, query in enumerate(queries):
                keys, values = near[:, :, head * kv_heads // len(queries)].unbind(1)
                scores = keys @ query * scale
                weights = (cap * (scores / cap).tanh() if cap else scores).exp()
                total = weights.sum() + (0 if sinks is None else sinks[head].double().exp())
                out[row, head * head_size : (head + 1) * head_size] = weights @ values / total

    def latent_attention(self, batch, queries, kv, layer, scale, out):
        for row, history in histories(batch, kv, layer):
            vectors = history.flatten(1)
            heads = queries[row].double().view(-1, vectors.shape[1])
            for query, own in zip(heads, out[row].view(len(heads), -1), strict=True):
                weights = (vectors @ query * scale).exp()
                own[:] = (weights @ vectors / weights.sum())[-len(own) :]

    def short_conv(self, batch, x, convolution, states, offset, out):
        taps, channels = convolution.weights.shape
        filters, bias = convolution.weights.double().T[:, None], convolution.bias
        stretch = Stretch(batch, states, offset, (taps - 1) * channels)
        for rows, before, tables in stretch.sequences():
            first, second, third = (x[rows, part * channels : (part + 1) * channels].double() for part in range(3))
            inputs = torch.cat([before.view(taps - 1, channels), first * third if convolution.is_gated else first])
            sums = functional.conv1d(inputs.T, filters, bias if bias is None else bias.double(), groups=channels).T
            out[rows] = second * sums if convolution.is_gated else sums / (1 + (-sums).exp())
            for done, own in enumerate(tables.values(), 1):
                stretch.write(own, inputs[done : done + taps - 1])

    def gated_delta(self, batch, qkv, gates, rule, states, offset, out):
        """As its paper has it: S = decay * (I - strength * k k') S + strength * k v'."""
        key_heads, key_size, value_size, rates, time_bias = rule
        heads, panels = len(rates), -(-value_size // 16)
        stretch = Stretch(batch, states, offset, heads * panels * key_size * 16)
        for _, before, tables in stretch.sequences():
            matrices = torch.cat(before.view(heads, panels, key_size, 16).unbind(1), 2)
            for row, own in tables.items():
                queries, keys = qkv[row, : 2 * key_heads * key_size].double().view(2, key_heads, key_size)
                values = qkv[row, 2 * key_heads * key_size :].double().view(heads, value_size)
                for head, matrix in enumerate(matrices[:, :, :value_size]):
                    q, k = (one[head * key_heads // heads] for one in (queries, keys))
                    q, k = q / ((q @ q + 1e-6) * key_size).sqrt(), k / (k @ k + 1e-6).sqrt()
                    b, a = gates[row, head - 2 * heads].double(), gates[row, head - heads].double()
                    strength, decay = 1 / (1 + (-b).exp()), (rates[head] * softplus(a + time_bias[head])).exp()
                    forget = decay * (torch.eye(key_size) - strength * k.outer(k))
                    matrix[:] = forget @ matrix + strength * k.outer(values[head])
                    out[row, head * value_size : (head + 1) * value_size] = q @ matrix
                stretch.write(own, torch.stack(matrices.split(16, 2), 1))

    def activate(self, x, out, activation=SILU):
        linear, cubic, limit, up_offset, is_erf = activation
        gate, *up = x.double().split(out.shape[1], 1)
        activated = FUNCTIONS[Activation(linear, cubic, is_erf=is_erf)](torch.where(gate > limit, limit, gate))
        out[:] = activated * (functional.hardtanh(up[0], -limit, limit) + up_offset) if up else activated

    def add_scale(self, x, out, scale):
        out[:] = scale * out.double() + (0 if x is None else scale * x.double())

    def scale_by_position(self, batch, x, scales, columns):
        for row, position in enumerate(batch.positions.tolist()):
            x[row, :columns] *= float(scales[position])

    def gate(self, x, gates, function, columns=None):
        gates = (gates if columns is None else gates[:, columns]).double()
        sigmoid = 1 / (1 + (-gates).exp())
        factors = {"softplus": softplus(gates), "sigmoid": sigmoid, "silu": gates * sigmoid}[function]
        x[:] = x * factors.repeat_interleave(x.shape[1] // gates.shape[1], 1)

    def gather_columns(self, x, columns, out, first_column=0):
        for place, column in enumerate(columns.tolist(), first_column):
            out[:, place] = x[:, column]

    def route(self, logits, router, choices, weights):
        for row, own in enumerate(logits.double()):
            scores = own.exp() / (own.exp().sum() if router.scoring == "softmax" else 1 + own.exp())
            chosen = chosen_experts(
                (scores + (0 if router.choice_bias is None else router.choice_bias)).tolist(), router
            )
            choices[row] = torch.tensor(chosen)
            total = scores[chosen].sum() + router.epsilon if router.normalize else 1
            weights[row] = router.scale * scores[chosen] / total
            if router.expert_scales is not None:
                weights[row] *= router.expert_scales[chosen]

    def grouped_linear(self, x, stack, choices, out, first_column=0):
        chosen = [*range(len(stack))] * (len(out) // len(stack)) if choices is None else choices.flatten().tolist()
        for row, (values, index) in enumerate(zip(x.repeat_interleave(len(out) // len(x), 0), chosen, strict=True)):
            self.linear(values[None], stack[index], out[row : row + 1], first_column)

    def add_choices(self, x, weights, add, out):
        for row, own in enumerate(x.double().split(weights.shape[1])):
            out[row] = weights[row].double() @ own + (out[row] if add else 0)

    def choice_slots(self, slots, choices, matrices, out):
        for row, slot in enumerate(slots.tolist()):
            chosen = range(matrices) if choices is None else choices[row].tolist()
            out[row] = torch.tensor([slot * matrices + index if slot >= 0 else -1 for index in chosen])

    def soft_cap(self, logits, cap):
        logits[:] = cap * (2 * (2 * logits.double() / cap).sigmoid() - 1)

    def keep_logit_rows(self, batch, x, out):
        for kept, row in enumerate(batch.logit_rows.tolist()):
            out[kept] = x[row]

    def lora_shrink(self, x, stack, slots, scale, out):
        for row, a, _ in adapter_rows(stack, slots):
            out[row, : len(a)] = a @ x[row].double() * scale

    def lora_lookup(self, batch, stack, out):
        one_hot = functional.one_hot(torch.tensor(tokens_of(batch)), stack.inputs)
        self.lora_shrink(one_hot, stack, batch.adapter_slots, 1, out)

    def lora_expand(self, x, stack, slots, offset, add, out):
        for row, a, b in adapter_rows(stack, slots):
            delta = (b @ x[row, : len(a)].double())[: out.shape[1] - offset]
            columns = out[row, offset : offset + len(delta)]
            columns[:] = delta + columns if add else delta

    def log_softmax(self, logits):
        logits[:] = logits.double() - logits.double().logsumexp(1, keepdim=True)

    def sample(self, logits, settings, out):
        for row, setting in enumerate(settings.numpy().view(SAMPLE_SETTINGS).ravel()):
            if not np.isfinite(logits[row].numpy().max()):
                out[row] = NO_TOKEN
            elif setting["temperature"] == 0:
                out[row] = int(logits[row].numpy().argmax())
            else:
                stream = splitmix64(mixed(int(setting["seed"])))
                uniform = [next(stream) for _ in range(setting["position"] + 1)][-1] / 2**64
                out[row] = int((kept_probabilities(logits[row], setting).cumsum() <= uniform).sum())

    def gather_kv(self, kv, blocks, chunk):
        for block, part in zip(blocks, chunk.split(kv.layout.block_size, 2), strict=True):
            part[:] = kv.data[block].permute(2, 1, 0, 3, 4).flatten(3)

    def scatter_kv(self, kv, blocks, chunk):
        for block, part in zip(blocks, chunk.split(kv.layout.block_size, 2), strict=True):
            if block >= 0:
                kv.data[block] = part.permute(2, 1, 0, 3).unflatten(3, kv.data.shape[-2:])

    def gather_pages(self, states, blocks, pages):
        pages[:] = torch.stack([states.data[block][: states.page_floats] for block in blocks])

    def scatter_pages(self, states, blocks, pages):
        for index, block in enumerate(blocks):
            states.data[block][: states.page_floats] = pages[index]
