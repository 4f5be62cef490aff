"""Rows with worked solutions, and what start-up makes of them."""

import json
from contextlib import closing

from device import PLAIN
from reciters import real_template, write_reciter

from grpocli.config.resolve import resolve
from grpocli.startup.inputs import load_inputs


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def worked_rows(count, start=0):
    """In the tiny tokenizer's letters. The answer stands only in the last of four lines."""
    return [
        {"problem": f"{n}+50=", "answer": str(n + 50), "solution": f"a{n}\nb\nc\n1=\\boxed{{{n + 50}}}"}
        for n in range(start, start + count)
    ]


def model_with(folder, template, eos="<|endoftext|>"):
    return write_reciter(folder / template, ["x"], real_template(template), eos=eos)


def inputs_for(folder, model, rows, **flags):
    data = write_rows(folder / "rows.jsonl", rows)
    config = resolve(PLAIN | {"pretrain": model, "prompt_data": data, "rollout_batch_size": 1} | flags)
    with closing(load_inputs(config, grader_workers=1)) as inputs:
        return inputs
