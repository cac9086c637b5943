"""The class of every command: it takes vLLM's spellings, and its help fits any terminal."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

from asyncllm.cli.spelling import Vocabulary, meanings_of, options_of, plain_words, read_words
from asyncllm.cli.vllm.table import SHORT_FLAGS


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        asks_for_help = any(word == "-h" or word.partition("=")[0] == "--help" for word in args)
        return super().parse_args(ctx, ["--help"] if asks_for_help else self.respell(ctx, args))

    def respell(self, ctx: Any, args: list[str]) -> list[str]:
        options = options_of(self.params)
        # Where an argument could still follow, a list flag can take only one value each time.
        takes_lists = bool(args) and not args[0].startswith("-") and all(param.nargs > 0 for param in self.params)
        meanings = meanings_of(options)
        shorts = {short: meanings[name] for short, name in SHORT_FLAGS.items() if name in meanings}
        given = read_words(args, Vocabulary(shorts | meanings), takes_lists=takes_lists)
        if given.problems:
            ctx.fail("\n".join(given.problems))
        return plain_words(given.flags, given.arguments, options)

    def get_short_help_str(self, limit: int = 0) -> str:
        """The list of commands wraps a long line, so it need not be cut."""
        return super().get_short_help_str(limit=200)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the flags under their panels' headings. Typer's own panels would cut a long name to fit a column."""
        panels = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                panels[getattr(param, "rich_help_panel", None) or f"{param.param_type_name.title()}s"].append(record)
        for heading, records in panels.items():
            with formatter.section(heading):
                formatter.write_dl(records)
