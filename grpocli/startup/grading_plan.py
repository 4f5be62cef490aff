"""The plan's rows on the data, rewards, accuracy, evaluation and the prompt."""

from collections.abc import Iterator

from grpocli.config.config import Config
from grpocli.config.sections import RewardConfig
from grpocli.config.values import weighted
from grpocli.prompts.problems import Problems
from grpocli.reward.scorer import reward_names
from grpocli.startup.inputs import Inputs
from grpocli.task import BUILT_IN
from grpocli.tools.partners import Partners

_PROMPT_CHARACTERS = 900


def grading_lines(config: Config, inputs: Inputs | None) -> Iterator[tuple[str, str]]:
    """`inputs` is None where the data is not at hand."""
    if config.mode.dry_run:
        return
    if inputs and inputs.problems:
        yield (
            "Data",
            f"{inputs.problems.summary()}; {', '.join(dict.fromkeys(each.origin for each in inputs.problems.sources))}",
        )
    if revisions := config.pins.revisions:
        yield "Commits", ", ".join(f"{name} {commit[:12]}" for name, commit in revisions.items())
    yield "Reward", _rewards(config.reward)
    yield "Correct", _correctness(config.reward, inputs)
    if config.evaluates:
        yield "Evaluation", _evaluation(config, inputs)
    if inputs and inputs.partners:
        yield "Tools" if config.tools.tool else "Turns", _turns(config, inputs.partners)
    if inputs and inputs.sandbox:
        yield "Sandbox", f"the model's code is confined by {inputs.sandbox.kind}"
    if inputs:
        yield from _prompt_lines(inputs)


def _turns(config: Config, partners: Partners) -> str:
    reader = partners.turn_format.reader
    notations = {"in the model's own notation": reader.native, "in fenced Python blocks": reader.runs_fences}
    called = " or ".join(notation for notation, is_used in notations.items() if is_used)
    parts = [f"{', '.join(reader.schemas)}, called {called}"] if reader.schemas else []
    return "; ".join([*parts, f"up to {config.tools.max_turns} turns"])


def _prompt_lines(inputs: Inputs) -> Iterator[tuple[str, str]]:
    chat_format = inputs.chat_format
    summary, chat = chat_format.summary(), chat_format.chat
    prompt = (inputs.problems or next(iter(inputs.data.benchmarks.values()))).prompt(0, 0)
    template = summary["template"]
    if chat and chat_format.template.chat_for_messages:
        template = "the model's own" if template == "chat" else f"{template}; the model's own for rows of messages"
        template += f", dated {chat.date:%Y-%m-%d}" if "strftime_now" in chat.source else ""
    yield "Template", template
    yield "Stops at", ", ".join([*summary["stop_tokens"], *map(repr, summary["stop_strings"])]) or "the length limit"
    if ends := summary["thinking_ends"]:
        yield "Thinking", f"the answer is read after {ends[0]}"
    text, half = chat_format.spell(prompt.token_ids.tolist()), _PROMPT_CHARACTERS // 2
    yield "First prompt", repr(text) if len(text) <= 2 * half else f"{text[:half]!r} … {text[-half:]!r}"


def _rewards(config: RewardConfig) -> str:
    terms = [f"the rewards of {config.env}"] if config.env else []
    for name, weight in map(weighted, config.reward_fn or (() if config.env else (BUILT_IN,))):
        values = f" ({config.correct_reward:g} if right, else {config.incorrect_reward:g})" if name == BUILT_IN else ""
        terms.append(("" if weight == 1 else f"{weight:g} × ") + name + values)
    parts = [" + ".join(terms)]
    if config.reward_scale != 1:
        parts.append(f"scaled by {config.reward_scale:g}")
    if config.non_stop_fixed_reward is not None:
        parts.append(f"{config.non_stop_fixed_reward:g} if cut off")
    if config.non_stop_penalty:
        parts.append(f"less {abs(config.non_stop_penalty):g} if cut off")
    if config.overlong_buffer:
        parts.append(f"less up to 1 over the last {config.overlong_buffer:,} tokens")
    return "; ".join(parts)


def _correctness(config: RewardConfig, inputs: Inputs | None) -> str:
    if config.accuracy_from not in (None, BUILT_IN):
        return f"{config.accuracy_from} gives over {config.pass_mark:g}"
    by_grader = f"the built-in grader finds the gold in the {config.answer_format} answer"
    sets = [each for each in (inputs.problems, *inputs.data.benchmarks.values()) if each] if inputs else []
    has_gaps = any(not kind.gold_is_value for each in sets for kind in each.by_kind())
    if BUILT_IN in reward_names(config) or config.accuracy_from:
        return by_grader + ("; a row without a gold is never correct" if has_gaps else "")
    by_sum = f"the summed reward reaches --correct_reward {config.correct_reward:g} (see --accuracy_from)"
    if inputs:
        if not has_gaps:
            return by_grader
        if not any(kind.gold_is_value for each in sets for kind in each.by_kind()):
            return f"there are no gold answers, so: {by_sum}"
    return f"{by_grader}; without a gold, {by_sum}"


def _evaluation(config: Config, inputs: Inputs | None) -> str:
    flags = config.evaluation
    names = flags.eval_data or "validation"
    if inputs:
        names = ", ".join(f"{name} ({_size(rows)})" for name, rows in inputs.data.benchmarks.items())
    sampling = "greedy" if flags.eval_temperature == 0 else f"at temperature {flags.eval_temperature:g}"
    if flags.eval_temperature and (flags.eval_top_p < 1 or flags.eval_top_k > 0):
        sampling += f", top-p {flags.eval_top_p:g}, top-k {flags.eval_top_k}"
    when = "" if config.mode.eval_only else f"; every {flags.eval_steps} steps"
    limit = f", up to {flags.eval_generate_max_length:,} tokens" if flags.eval_generate_max_length else ""
    return f"{names}; {flags.eval_n} per problem, {sampling}{limit}{when}"


def _size(rows: Problems) -> str:
    distinct = len(set(rows.ids))
    return f"{len(rows):,}" if distinct == len(rows) else f"{distinct:,} problems in {len(rows):,} rows"
