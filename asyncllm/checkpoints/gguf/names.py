"""The names of GGUF files: the splits of one model, and the choice among a folder's or a repository's models."""

import re
from collections.abc import Iterable
from pathlib import Path

from asyncllm.types.errors import StartupError

SUFFIX = ".gguf"
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)
# Files that go with a model: its vision encoder, the statistics that its quantizer used, and draft models.
_COMPANION = re.compile(r"(^|/)((mtp|eagle3|dflash|dspark)-|imatrix)[^/]*$|mmproj|[._-]imatrix\.gguf$", re.IGNORECASE)
# A name such as x-Q4_K_M-imatrix.gguf is that of a model which was quantized with such statistics.
_MADE_WITH_IMATRIX = re.compile(r"q\d_\w+[._-]imatrix\.gguf$", re.IGNORECASE)


def split_names(name: str) -> list[str]:
    """The names of all splits of the model that the file `name` belongs to, going by that name alone."""
    if not (split := _SPLIT.fullmatch(name)) or not int(split["count"]):
        return [name]
    return [f"{split['stem']}-{number + 1:05}-of-{split['count']}{SUFFIX}" for number in range(int(split["count"]))]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model. The shortest names come first, so `Q4_K_M` comes before `UD-Q4_K_M`."""
    own = (name for name in files if name.lower().endswith(SUFFIX) and not _is_companion(name))
    firsts = {_SPLIT.sub(rf"\g<stem>-00001-of-\g<count>{SUFFIX}", name) for name in own}
    return sorted(firsts, key=lambda name: (len(name), name))


def _is_companion(name: str) -> bool:
    return bool(_COMPANION.search(_MADE_WITH_IMATRIX.sub("", name)))


def files_under(folder: Path) -> list[str]:
    """Large models often have a folder for each quantization, so this looks one level down."""
    return [str(path.relative_to(folder)) for pattern in ("*.gguf", "*/*.gguf") for path in folder.glob(pattern)]


def with_tag(models: Iterable[str], tag: str) -> list[str]:
    """The tag must be a whole word, in any case. So `Q4_K` does not match `Q4_K_M`, nor `F16` match `BF16`."""
    return [name for name in models if re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", name, re.IGNORECASE)]


def no_such_model(place: object, wanted: str | None, models: list[str]) -> StartupError:
    others = f"; it has {listed(models)}" if models else ""
    return StartupError(f"{place} has no GGUF file{f' for {wanted!r}' if wanted else ''}{others}")


def listed(names: list[str], most: int = 30) -> str:
    return ", ".join(map(repr, sorted(names)[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
