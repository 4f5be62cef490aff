"""What vLLM is sent for a prompt with pictures, and the real SmolVLM under it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from harness import arguments, metrics_of
from tiny import make_prompt, make_trajectory

from grpocli.errors import RunError
from grpocli.inference.vllm_pictures import PicturePrompts
from grpocli.prompts.demo_pictures import splits
from grpocli.records import ModelInput, Picture, ShownPicture

PLACEHOLDER = 9


def test_a_prompt_is_expanded_once_and_must_come_out_as_the_learners():
    def engine_input(slots, responses):
        """From an engine that gives each placeholder that many."""

        def render(requests):
            sent.append(ids := requests[0]["prompt_token_ids"])
            return [{"prompt_token_ids": [each for each in ids for _ in range(slots if each == PLACEHOLDER else 1)]}]

        prompts = PicturePrompts(SimpleNamespace(render_cmpl=render), processor)
        return [prompts.engine_input(make_trajectory(each, prompt))["prompt_token_ids"] for each in responses]

    sent, shown = [], ShownPicture(Picture("a", 30, 20), 1, np.array([1, 2]))
    prompt = replace(make_prompt(0), input=ModelInput(np.array([5, 9, 9, 6]), (shown,), np.array([5, 9, 6])))
    processor = SimpleNamespace(store=SimpleNamespace(open=str), family=SimpleNamespace(options=lambda _: {}))
    assert engine_input(2, [[7], [PLACEHOLDER]]) == [[5, 9, 9, 6, 7], [5, 9, 9, 6, PLACEHOLDER]]
    assert sent == [[5, 9, 6]]
    with pytest.raises(RunError, match="30 × 20 in other tokens"):
        engine_input(3, [[7]])


@pytest.mark.vllm
@pytest.mark.sweep
def test_smolvlm_agrees_over_three_updates_with_a_picture_that_recurs(flags, tmp_path):
    (tmp_path / "circles.png").write_bytes(splits()["train"][4]["image"])
    rows = [{"problem": question, "image": "circles.png"} for question in ("Describe it.", "What are the colours?")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags |= {"pretrain": "HuggingFaceTB/SmolVLM-256M-Instruct", "prompt_data": tmp_path / "rows.jsonl"}
    flags |= {"sampler": "vllm", "sampler_cache_gib": 0.5, "vllm_sleep": True, "checkpoint_minutes": 0}
    flags |= {"prompt_template": "chat", "max_image_tokens": 64, "rollout_batch_size": 2}
    command = [sys.executable, "-m", "grpocli", *arguments(flags | {"learning_rate": 1e-4, "max_steps": 4})]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    steps = metrics_of(flags["run_dir"])
    assert len(steps) == 4 and all(each["train/policy_grad_norm"] > 0 for each in steps)
    assert max(each["train/sampler_learner_logprob_gap_max"] for each in steps) < 1e-3
