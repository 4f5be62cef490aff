"""The `grpo-train` command. Imports nothing heavy until the flags are valid."""

import inspect
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperCommand

from grpocli import __version__
from grpocli.config import help, oat
from grpocli.config.config import FLAGS, Config
from grpocli.config.flag import Flag
from grpocli.config.other_trainers import our_flag_for
from grpocli.config.resolve import resolve
from grpocli.errors import Stop, printable

_OF_THE_COMMAND = {"version": bool, "help_all": bool, "help_on": str}


class _Command(TyperCommand):
    """The command's parser, which answers other trainers' settings with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Record each flag's last place. Refuse stray words here, since click would print a key that is among them."""
        if ctx.resilient_parsing:  # completing a command line that is half typed
            return super().parse_args(ctx, args)
        known = {spelling for each in self.params for spelling in (*each.opts, *each.secondary_opts)}
        flags = (word for word in args if word.startswith("--"))
        unknown = (word for word in flags if "--" + word[2:].partition("=")[0].replace("-", "_") not in known)
        if answers := [printable(answer) for answer in map(our_flag_for, unknown) if answer]:
            ctx.fail("\n".join(answers))
        args = _with_runs_joined(args) or ["--help"]
        _, strays, order = self.make_parser(ctx).parse_args(args=list(args))
        if strays:
            before = args[args.index(strays[0]) - 1] if args.index(strays[0]) else ""
            if answers := [printable(answer) for word in strays if "=" in word and (answer := our_flag_for(word))]:
                ctx.fail("\n".join(answers))
            if before.replace("-", "_") == "__use_wb":
                ctx.fail("--use_wb takes no value. For the key, run wandb login or set WANDB_API_KEY.")
            ctx.fail(printable(f"Unexpected argument {strays[0]!r}. A switch takes no value; quote one with spaces."))
        ctx.obj = {parameter.name: place for place, parameter in enumerate(order)}
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(help.everyday())


def _with_runs_joined(args: list[str]) -> list[str]:
    """A shell turns `--compare runs/*` into one word for each run."""
    start = args.index("--compare") + 1 if "--compare" in args else len(args)
    runs = list(takewhile(lambda word: not word.startswith("-"), args[start:]))
    return [*args[:start], ",".join(runs), *args[start + len(runs) :]] if runs else args


def _option(name: str, kind: Any, flag: Flag | None = None) -> inspect.Parameter:
    """An option that is None unless given, so that presets can tell a flag from a default."""
    names = filter(None, (name, flag and flag.alias))
    spellings = [f"--{each}/--no_{each}" if kind is bool else f"--{each}" for each in names]
    choices = [str(each) for each in flag.choices] if flag else []
    is_oats = flag is None and name not in _OF_THE_COMMAND
    option = typer.Option(None, *spellings, hidden=is_oats, autocompletion=(lambda: choices) if choices else None)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)


def _options() -> list[inspect.Parameter]:
    options = [
        _option(name, bool if flag.kind is bool else list[str] if flag.repeatable or flag.accumulates else str, flag)
        for name, flag in FLAGS.items()
    ]
    others = _OF_THE_COMMAND | dict.fromkeys(oat.SWITCHES, bool) | dict.fromkeys(oat.VALUED, str)
    return options + [_option(name, kind) for name, kind in others.items()]


def build_app(action: Callable[[Config], int]) -> typer.Typer:
    """A typer app that passes the checked Config to `action` and exits with its status."""

    def command(ctx: typer.Context, version: bool, help_all: bool, help_on: str | None, **flags: Any) -> None:
        try:
            if version or help_all or help_on is not None:
                print(
                    f"grpo-train {__version__}" if version else help.on_word(help_on) if help_on else help.everything()
                )
                return
            status = action(resolve({name: flags[name] for name in sorted(ctx.obj, key=ctx.obj.get) if name in flags}))
        except Stop as stop:
            print(printable(f"Error: {stop}"), file=sys.stderr)
            status = stop.exit_status
        raise typer.Exit(status)

    options = [inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context), *_options()]
    command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    command.__annotations__ = {option.name: option.annotation for option in options}
    app = typer.Typer(add_completion=True, pretty_exceptions_enable=False, rich_markup_mode=None)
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
