"""Reports a YAML file of settings that can't be read."""

from collections.abc import Iterator
from contextlib import contextmanager

from asyncllm.types.errors import StartupError


@contextmanager
def yaml_errors(file: str) -> Iterator[None]:
    """Turns a failure to read or parse `file` into one line that names it and the cause.

    PyYAML's own message is not used, since it quotes the faulty line, and that may hold a password or an API key.
    """
    import yaml

    try:
        yield
    except StartupError:
        raise
    except OSError as error:
        raise StartupError(f"can't read {file}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise StartupError(f"{file} is not text in UTF-8: {error.reason} at position {error.position}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartupError(f"{file} is not valid YAML{place}") from None
