"""Whether one model can draft for another, its target."""

from asyncllm.models.config import ModelConfig
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError

# Tunings of one model rename a few special tokens or add some, and GGUF files pad the list. That only costs guesses.
LEAST_SHARED = 0.99


def check_architectures(draft: ModelConfig, target: ModelConfig, context: int) -> None:
    """A model with RoPE may run past its trained length, where it only guesses worse."""
    if draft.bidirectional:
        raise StartupError("it is an encoder, which can't guess tokens")
    if draft.recurrent or target.recurrent:
        which = "it" if draft.recurrent else "the model that it would draft for"
        raise StartupError(f"{which} has recurrent layers, whose state can't share a KV pool with a second model")
    if draft.family.names.positions and draft.max_positions < context:
        raise StartupError(f"it has only {draft.max_positions} positions: lower --max-model-len to that")


def check_tokenizers(draft: Tokenizer, target: Tokenizer) -> None:
    """The models exchange token ids, so an id must mean the same to both."""
    own, wanted = draft.get_vocab(), target.get_vocab()
    shared = own.keys() & wanted.keys()
    if moved := [token for token in shared if own[token] != wanted[token] and wanted[token] not in target.special_ids]:
        token = min(moved, key=wanted.__getitem__)
        raise StartupError(f"it has another tokenizer, in which {token!r} is token {own[token]}, not {wanted[token]}")
    if len(shared) < LEAST_SHARED * (size := max(len(own), len(wanted))):
        raise StartupError(f"it has another tokenizer, which shares only {len(shared)} of {size} tokens")
