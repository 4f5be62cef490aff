"""The `grpo-train` command. Imports nothing heavy until the flags are valid."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from grpocli import __version__
from grpocli.config import oat, reference
from grpocli.config.config import FLAGS, Config
from grpocli.config.resolve import resolve
from grpocli.errors import Stop, printable

_SUMMARY = "Train a language model on verifiable maths rewards with the GRPO family. Start with: grpo-train --demo"


class _Command(TyperCommand):
    """The command's parser, with help in plain text: boxed help cuts long flag names short and is slow to draw."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Record each flag's last place. Refuse stray words here, since click would print a key that is among them."""
        _, strays, order = self.make_parser(ctx).parse_args(args=list(args))
        if strays:
            before = args[args.index(strays[0]) - 1] if args.index(strays[0]) else ""
            if before.replace("-", "_") == "__use_wb":
                ctx.fail("--use_wb takes no value. For the key, run wandb login or set WANDB_API_KEY.")
            ctx.fail(printable(f"Unexpected argument {strays[0]!r}. A switch takes no value; quote one with spaces."))
        ctx.obj = {parameter.name: place for place, parameter in enumerate(order)}
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        for paragraph in (_SUMMARY, reference.SYNTAX):
            formatter.write_paragraph()
            formatter.write_text(paragraph)
        for title, flags in reference.topics():
            rows = []
            for flag in flags:
                default = reference.default_text(flag)
                rows.append((reference.usage(flag), flag.help + (f" [default: {default}]" if default else "")))
            with formatter.section(title):
                formatter.write_dl(rows)


def _option(name: str, kind: Any, alias: str | None = None) -> inspect.Parameter:
    """An option that is None unless given, so that presets can tell a flag from a default."""
    spellings = [f"--{each}/--no_{each}" if kind is bool else f"--{each}" for each in (name, alias) if each]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=typer.Option(None, *spellings), annotation=kind | None
    )


def _options() -> list[inspect.Parameter]:
    options = [
        _option(name, bool if flag.kind is bool else list[str] if flag.repeatable else str, flag.alias)
        for name, flag in FLAGS.items()
    ]
    options += [_option(name, bool) for name in (*oat.SWITCHES, "version")]
    return options + [_option(name, str) for name in oat.VALUED]


def build_app(action: Callable[[Config], int]) -> typer.Typer:
    """A typer app that passes the checked Config to `action` and exits with its status."""

    def command(ctx: typer.Context, version: bool | None, **flags: Any) -> None:
        if version:
            print(f"grpo-train {__version__}")
            return
        try:
            status = action(resolve({name: flags[name] for name in sorted(ctx.obj, key=ctx.obj.get) if name in flags}))
        except Stop as stop:
            print(printable(f"Error: {stop}"), file=sys.stderr)
            status = stop.exit_status
        raise typer.Exit(status)

    options = [inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context), *_options()]
    command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    command.__annotations__ = {option.name: option.annotation for option in options}
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    settings = {"token_normalize_func": lambda token: token.replace("-", "_"), "help_option_names": ["-h", "--help"]}
    app.command(cls=_Command, context_settings=settings)(command)
    return app


def _dispatch(config: Config) -> int:
    if config.mode.grade_file is not None:
        from grpocli.commands.grade_file import grade_file

        return grade_file(config)
    if config.mode.compare is not None:
        from grpocli.commands.compare import compare

        return compare(config)
    if config.mode.print_plan:
        from grpocli.commands.print_plan import print_plan

        return print_plan(config)
    from grpocli.commands.launch import final_status, launch

    return final_status(launch(config))


def main(argv: Sequence[str] | None = None) -> None:
    build_app(_dispatch)(args=argv, prog_name="grpo-train")
