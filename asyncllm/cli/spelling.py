"""Reads flags the way `vllm serve` does."""

from typing import Any

from typer.core import TyperCommand


class VllmSpelling(TyperCommand):
    """Takes `--max_model_len` for `--max-model-len` and, after the model, `--api-key A B` for two keys."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for param in self.params if param.multiple for name in param.opts}
        # If a command takes any number of positional arguments, a list flag can take only one value each time.
        if any(param.nargs < 0 for param in self.params):
            lists.clear()
        spelled: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                flag = flag.replace("_", "-")
                word = flag + equals + value
            elif flag in lists and spelled[-1] != flag and not args[0].startswith("-"):
                spelled.append(flag)
            spelled.append(word)
        if sum(word.partition("=")[0] == "--config" for word in spelled) > 1:
            ctx.fail("--config is given twice, and only one file can be read")
        return super().parse_args(ctx, spelled)
