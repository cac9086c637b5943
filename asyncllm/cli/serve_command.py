"""Reads all that `asyncllm serve` is given: its command line, its `--config` file and the environment."""

import os
from typing import Any

import typer

from asyncllm.cli.command import Command
from asyncllm.cli.config_file import as_defaults, read_config
from asyncllm.cli.report import exit_with_errors, one_line_errors
from asyncllm.cli.spelling import Given, is_off, options_of, plain_words, read_words
from asyncllm.cli.vllm.review import Review, vocabulary_of

REVIEW = "review"  # the key in the context's `meta`


class ServeCommand(Command):
    """Passes on only our own flags. The command finds what became of the others in a `Review`, and reports it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        review = ctx.meta[REVIEW] = Review(options_of(self.params))
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if review.refusals:
                exit_with_errors([*review.refusals, error.format_message()])
            raise

    def respell(self, ctx: Any, args: list[str]) -> list[str]:
        review: Review = ctx.meta[REVIEW]
        vocabulary = vocabulary_of(review.options)
        line = read_words(args, vocabulary, takes_lists=True)
        # A list may have taken the model, even if the file names another. In `--api-key KEY MODEL` it would be a key.
        if not line.arguments and "--model" not in line.flags:
            line = read_words(args, vocabulary, takes_lists=False)
        with one_line_errors():
            file = read_config(line.flags["--config"][0], review.options) if "--config" in line.flags else Given()
        review.refusals += [*line.problems, *file.problems]

        flags = review.flags(line.flags)
        defaults = review.flags({name: values for name, values in file.flags.items() if name not in line.flags})
        is_strict = not is_off((defaults | flags).get("--fail-on-environ-validation", ["false"])[0])
        defaults |= review.variables(os.environ, refuses_unknown=is_strict)
        ctx.default_map = as_defaults(defaults, review.options)

        models = list(dict.fromkeys([*flags.pop("--model", []), *line.arguments]))
        if len(models) > 1:
            review.refusals.append("more than one model is named, or a value has no flag before it")
        return plain_words(flags, models[:1], review.options)
