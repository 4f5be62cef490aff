"""Attention over a packed row against attention written from its formula, one sequence at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpocli.model.attention import SegmentAttention
from grpocli.model.layout import lay_out

CPU = torch.device("cpu")
DIM = 8


def naive(query, key, value, window):
    """For one sequence: [tokens, heads, dim]."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    is_seen = (distance >= 0) & (distance < (window or len(query)))
    scores = torch.einsum("qhd,khd->hqk", query, key) / DIM**0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen, -torch.inf).softmax(dim=-1), value)


def group_layout(prompt, responses):
    return lay_out([np.array([0] * prompt + [index + 1] * length, np.int32) for index, length in enumerate(responses)])


def random_states(layout, key_heads):
    torch.manual_seed(0)
    return [torch.randn(len(layout.token_ids), heads, DIM, requires_grad=True) for heads in (2, key_heads, key_heads)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    prompt=st.integers(1, 200),
    responses=st.lists(st.sampled_from([0, 1, 50, 127, 128, 129, 256, 300]), min_size=1, max_size=3),
    key_heads=st.sampled_from([1, 2]),
    window=st.sampled_from([None, 1, 20, 200]),
)
def test_outputs_and_gradients_at_any_length(prompt, responses, key_heads, window):
    layout = group_layout(prompt, responses)
    states = random_states(layout, key_heads)

    packed = SegmentAttention(layout, CPU, flash=False)(0, *states, None, window)

    found = packed[np.concatenate(layout.paths)]
    expected = torch.cat([naive(*(each[path] for each in states), window) for path in layout.paths])
    pull = torch.randn_like(found)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(each, states, pull) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("responses", [[2000], [2000, 1500, 1700]])
def test_what_backward_keeps_on_a_cpu_is_not_quadratic_in_the_length(responses):
    layout = group_layout(10, responses)
    states = random_states(layout, key_heads=1)
    kept = set()

    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.add(each.untyped_storage()) or each, lambda x: x):
        SegmentAttention(layout, CPU, flash=False)(0, *states, None, None)

    one_square_mask = 4 * max(responses) ** 2
    assert 0 < sum(storage.nbytes() for storage in kept) < one_square_mask / 4
