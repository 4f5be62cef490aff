"""The one rule for a run that ends early: whatever the cause, its last whole healthy step is saved."""

import logging
from collections.abc import Callable
from typing import NoReturn

from grpocli.cluster.world import PeerFailed, World
from grpocli.config.runs import quoted
from grpocli.errors import Interrupted, RunError, Stop, first_line
from grpocli.storage.store import RunStore

log = logging.getLogger(__name__)

# Here the other ranks may be busy for long, but will come. Elsewhere, one that does not come at once is inside a
# collective on the devices, which cannot end without the rank that failed.
_INDEPENDENT_PHASES = ("generate", "evaluate")
_SECONDS_TO_AGREE = 10


def end_early(error: Exception, world: World, store: RunStore | None, prepare: Callable[[], None]) -> NoReturn:
    """Bring the other ranks to the same point, save together, and raise. Without a `store` nothing is saved."""
    patience = None if world.heartbeat.phase in _INDEPENDENT_PHASES else _SECONDS_TO_AGREE
    causes = error.causes if isinstance(error, PeerFailed) else world.share_failure(error, patience)
    if causes is None:
        _append(error, "Nothing more was saved: the other ranks are inside a collective that cannot end.")
        raise error
    failures = {rank: cause for rank, cause in causes.items() if not isinstance(cause, Interrupted)}
    if not failures:
        raise Interrupted(_save_after_signal(world, store, prepare) if store else "Stopped by a signal.") from None
    if isinstance(error, Interrupted):
        error = PeerFailed(failures)
    if store:
        rank, cause = min(failures.items())
        summary = str(cause).partition("\n")[0]
        log.warning(f"Rank {rank} is ending the run: {summary}")  # said now, in case saving crashes
        _append(error, *_save_after_failure(world, store, prepare))
    raise error


def _save_after_signal(world: World, store: RunStore, prepare: Callable[[], None]) -> str:
    """Only a checkpoint, since the job may have seconds left. Signals are heeded only between steps' updates."""
    _try(prepare)
    with world.heartbeat.during("save"):
        store.save_checkpoint()
    return f"Stopped by a signal, and saved {_how_to_continue(store)}"


def _save_after_failure(world: World, store: RunStore, prepare: Callable[[], None]) -> list[str]:
    if world.any(not store.holds_whole_step):
        return [f"Nothing more was saved: the weights had already moved on from step {store.step}."]
    if store.step == 0:
        return []  # there is nothing to lose, and corrected flags may take the folder
    _try(prepare)
    saves = {
        store.save_checkpoint: f"Saved {_how_to_continue(store)}",
        store.save_model: f"The model is saved in {store.model_path(store.step)}.",
    }
    lines = []
    for save, success in saves.items():
        try:
            with world.heartbeat.during("save"):
                save()
            lines.append(success)
        except RunError as failure:  # every rank gets these together
            lines.append(str(failure))
    return lines


def _try(prepare: Callable[[], None]) -> None:
    try:
        prepare()
    except Exception as error:  # a broken sampler must not cost the checkpoint, which may well fit beside it
        log.warning(f"Saving with the sampler awake, since it could not sleep ({first_line(error)}).")


def _how_to_continue(store: RunStore) -> str:
    checkpoint = store.checkpoint_path(store.step)
    return f"{checkpoint}. To continue, run the same command with --run_dir {quoted(checkpoint.parent.parent)}"


def _append(error: Exception, *lines: str) -> None:
    if isinstance(error, Stop):
        error.args = ("\n".join([str(error), *(line for line in lines if line != str(error))]),)
    else:
        for line in lines:
            error.add_note(line)
