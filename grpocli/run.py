"""Open a run: the way in for the command, and for programs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.loop.dry_run import DryRun
from grpocli.loop.evaluating import Evaluation
from grpocli.loop.session import Session
from grpocli.loop.supervised import SupervisedRun
from grpocli.loop.training import Run
from grpocli.report.console import Console
from grpocli.startup.preflight import preflight


def _kind_of_run(config: Config) -> type[Session]:
    if config.mode.eval_only:
        return Evaluation
    if config.mode.dry_run:
        return DryRun
    return SupervisedRun if config.objective.imitates else Run


@contextmanager
def open_run(config: Config, world: World, stop: Callable[[], bool] = lambda: False) -> Iterator[Any]:
    """Check the inputs, claim the folder and load the models. `stop` says whether a signal has come.

    Yields a `Run`, or under --eval_only an `Evaluation`. Either has `execute`.
    """
    with (
        Console(enabled=world.is_main) as console,
        preflight(config, world) as setup,
        closing(_kind_of_run(config)(setup, world, console, stop)) as run,
    ):
        yield run
