"""Finds the ops that one model calls, and in what shapes, so that its start checks those and no others."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.kernels import Activation, Kernels
from asyncllm.ops.selftest.check import Check, small_shape
from asyncllm.ops.selftest.states import RecurrentShape
from asyncllm.ops.selftest.trials import COMMON_OP_NAMES, OP_NAMES, PAGE_OP_NAMES

LONGEST_COMMON_HEAD = 256  # on a GPU, the norm of a longer head has a kernel of its own


def checks_for(ops: Ops, run_step: Callable[[], None]) -> list[Check]:
    """The checks that a step needs beside those of the common ops. While it runs, `ops` only notes each call."""
    checks: list[Check] = []

    def note(name: str, *arguments: object, **named: object) -> None:
        call = signature(getattr(Kernels, name)).bind(ops, *arguments, **named)
        call.apply_defaults()
        if (check := _check_of(ops, name, call.arguments)) and check not in checks:
            checks.append(check)

    before = dict(vars(ops))
    vars(ops).update({name: partial(note, name) for name in OP_NAMES})
    try:
        run_step()
    finally:
        for name in OP_NAMES:
            delattr(ops, name)
        vars(ops).update(before)
    if any(name in ("short_conv", "gated_delta") for name, _ in checks):  # states are copied outside the steps
        checks += [Check(name, small_shape(ops)) for name in PAGE_OP_NAMES]
    return checks


def _check_of(ops: Ops, name: str, call: dict[str, Any]) -> Check | None:
    shape = small_shape(ops)
    if name.endswith("attention"):
        shape = shape._replace(bidirectional=call["batch"].lengths is not None)
    match name:
        case "attention":
            layout = call["kv"].layout._replace(layers=1)
            shape = shape._replace(layout=layout, heads=call["out"].shape[1] // layout.head_size)
            shape = shape._replace(
                beyond_llama=call["window"] > 0, cap=call["cap"] > 0, sinks=call["sinks"] is not None
            )
        case "latent_attention":
            layout = call["kv"].layout._replace(layers=1)
            heads = call["queries"].shape[1] // (2 * layout.head_size)
            shape = shape._replace(layout=layout, heads=heads, latent_size=call["out"].shape[1] // heads)
        case "grouped_linear":
            stack = call["stack"]
            encoding = stack.format.encoding if isinstance(stack.format, Packed) else None
            has_more = stack.bias is not None or stack.input_order is not None
            shape = shape._replace(beyond_llama=has_more, encoding=encoding, in_turn=call["choices"] is None)
        case "short_conv":
            weights, bias, is_gated = call["convolution"]
            recurrent = shape.recurrent._replace(taps=len(weights), is_gated=is_gated)
            shape = shape._replace(recurrent=recurrent, beyond_llama=bias is not None)
        case "gated_delta":
            rule = call["rule"]
            sizes = (rule.key_heads, len(rule.rates), rule.key_size, rule.value_size)
            shape = shape._replace(recurrent=RecurrentShape(*sizes))
        case "route":
            shape = shape._replace(beyond_llama=call["router"].scoring == "sigmoid")
        case "head_norm" if call["first_column"] or call["weight"].shape[1] > LONGEST_COMMON_HEAD:
            shape = shape._replace(beyond_llama=True)
        case "activate" if call["activation"].is_erf:
            shape = shape._replace(activation=call["activation"])
        case "activate" if call["activation"] != Activation(*call["activation"][:2]):  # it is clamped or offset
            shape = shape._replace(beyond_llama=True)
        case _ if name in COMMON_OP_NAMES:
            return None
    return Check(name, shape)
