"""The plan's rows on the data, rewards, accuracy, evaluation and the prompt."""

from collections.abc import Iterator

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.problems import Problems
from grpocli.records import Prompt
from grpocli.startup.data import Data, only_seeds_differ
from grpocli.startup.inputs import Inputs
from grpocli.startup.pictures import picture_lines
from grpocli.startup.task_plan import reward_lines
from grpocli.task import Frame
from grpocli.tools.partners import Partners

_PROMPT_CHARACTERS = 900
_MOST_OTHER_PROMPTS = 8


def grading_lines(config: Config, inputs: Inputs | None) -> Iterator[tuple[str, str]]:
    """`inputs` is None where the data is not at hand."""
    if config.mode.dry_run:
        return
    if inputs and inputs.problems:
        origins = dict.fromkeys(each.origin for each in inputs.problems.sources)
        yield "Data", "; ".join([inputs.problems.summary(), *_held_out(inputs.data), *origins])
    if inputs and inputs.picture_sizes:
        yield from picture_lines(config, inputs.data)
    if revisions := config.pins.revisions:
        yield "Commits", ", ".join(f"{name} {commit[:12]}" for name, commit in revisions.items())
    yield from reward_lines(config.reward, inputs.data if inputs else None)
    if config.evaluates:
        yield "Evaluation", _evaluation(config, inputs)
    if inputs and inputs.partners:
        yield "Tools" if config.tools.tool else "Turns", _turns(config, inputs.partners)
    if inputs and inputs.sandbox:
        yield "Sandbox", f"the model's code is confined by {inputs.sandbox.kind}"
    if inputs:
        yield from _prompt_lines(inputs)


def _held_out(data: Data) -> list[str]:
    if not data.held_out:
        return []
    repeats = f", and {data.repeats_of_held_out:,} more with the same questions" if data.repeats_of_held_out else ""
    return [f"held out: {len(data.held_out):,}{repeats}"]


def _turns(config: Config, partners: Partners) -> str:
    reader = partners.turn_format.reader
    notations = {"in the model's own notation": reader.native, "in fenced Python blocks": reader.runs_fences}
    called = " or ".join(notation for notation, is_used in notations.items() if is_used)
    parts = [f"{', '.join(reader.schemas)}, called {called}"] if reader.schemas else []
    return "; ".join([*parts, f"up to {config.tools.max_turns} turns"])


def _prompt_lines(inputs: Inputs) -> Iterator[tuple[str, str]]:
    chat_format, sets = inputs.chat_format, inputs.data.sets.values()
    summary, chat = chat_format.summary(), chat_format.chat
    # The first problem of each kind stands for it.
    examples = [(rows, indices[0]) for rows in sets for indices in rows.by_kind().values()]
    own = "the model's own" + (f", dated {chat.date:%Y-%m-%d}" if chat and "strftime_now" in chat.source else "")
    templates = dict.fromkeys(rows.template_name(index) for rows, index in examples)
    yield "Template", "; ".join(own if name == "chat" else name for name in templates)
    yield "Stops at", ", ".join([*summary["stop_tokens"], *map(repr, summary["stop_strings"])]) or "the length limit"
    if ends := summary["thinking_ends"]:
        yield "Thinking", f"the answer is read after {ends[0]}"
    distinct: dict[str, tuple[Problems, int]] = {}
    for rows, index in examples:
        distinct.setdefault(rows.prompt_format(index), (rows, index))
    first, *others = (_prompt(inputs, rows, index) for rows, index in distinct.values())
    yield "First prompt", _quoted(first, chat_format)
    for prompt in others[:_MOST_OTHER_PROMPTS]:
        yield "Other prompt", f"{prompt.task.name}: {_quoted(prompt, chat_format)}"
    if rest := others[_MOST_OTHER_PROMPTS:]:
        yield "Other prompt", f"those of {', '.join(dict.fromkeys(each.task.name for each in rest))} differ too"


def _prompt(inputs: Inputs, rows: Problems, index: int) -> Prompt:
    """Under --preset sft, a training row's prompt has its own tools, and ends before the assistant's first turn."""
    prompt = rows.prompt(index, 0)
    return (
        inputs.demonstrations.of(rows[index], prompt).prompt
        if inputs.demonstrations and rows is inputs.problems
        else prompt
    )


def _quoted(prompt: Prompt, chat_format: ChatFormat) -> str:
    """With one placeholder for each picture."""
    unexpanded = prompt.input.unexpanded_ids
    text = chat_format.spell((prompt.token_ids if unexpanded is None else unexpanded).tolist())
    half = _PROMPT_CHARACTERS // 2
    return repr(text) if len(text) <= 2 * half else f"{text[:half]!r} … {text[-half:]!r}"


def _evaluation(config: Config, inputs: Inputs | None) -> str:
    flags = config.evaluation
    names = flags.eval_data or "validation"
    if inputs:
        names = ", ".join(f"{name} ({_size(rows, inputs.problems)})" for name, rows in inputs.data.benchmarks.items())
    sampling = "greedy" if flags.eval_temperature == 0 else f"at temperature {flags.eval_temperature:g}"
    if flags.eval_temperature and (flags.eval_top_p < 1 or flags.eval_top_k > 0):
        sampling += f", top-p {flags.eval_top_p:g}, top-k {flags.eval_top_k}"
    when = "" if config.mode.eval_only else f"; every {flags.eval_steps} steps"
    limit = f", up to {flags.eval_generate_max_length:,} tokens" if flags.eval_generate_max_length else ""
    return f"{names}; {flags.eval_n} per problem, {sampling}{limit}{when}"


def _size(rows: Problems, training: Problems | None) -> str:
    distinct = len(set(rows.ids))
    size = f"{len(rows):,}" if distinct == len(rows) else f"{distinct:,} problems in {len(rows):,} rows"
    if training and only_seeds_differ(rows, training):
        return f"{size}; its questions are the training ones, and only the seeds differ"
    if training and (like := _prompted_like(rows, training)):
        return f"{size}; prompted as {' and '.join(like)}"
    return size


def _prompted_like(rows: Problems, training: Problems) -> list[str]:
    """The training sources whose prompts a benchmark is given, where they do not all prompt alike."""
    names: dict[tuple[Frame | None, str], str] = {}
    for task in training.by_task():
        names.setdefault((task.frame, task.answer_format), task.name)
    found = (names.get((task.training_frame, task.answer_format)) for task in rows.by_task())
    return list(dict.fromkeys(filter(None, found))) if len(names) > 1 else []
