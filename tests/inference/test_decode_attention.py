"""The decoding kernels against attention written from its formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpocli.inference.decoding.decode_attention import BLOCK, BagAttention, FusedAttention
from grpocli.model.attention import causal_mask

BLOCKS, DIM = 4, 8


def naive(query, keys, values, position, window, scale):
    """For one row."""
    seen = slice(max(0, position + 1 - (window or position + 1)), position + 1)
    keys, values = (store.flatten(1, 2)[:, seen].double() for store in (keys, values))
    return (query.double() @ keys.mT * scale).softmax(dim=-1) @ values


@pytest.mark.parametrize("kernel", [BagAttention, FusedAttention])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    positions=st.lists(st.integers(0, BLOCKS * BLOCK - 1), min_size=1, max_size=5),
    heads=st.integers(1, 3),
    queries=st.integers(1, 3),
    window=st.sampled_from([None, 1, 20, 70]),
    scale=st.sampled_from([None, 0.1, 30.0]),  # the last overflows unless the peak is taken off
    shared_blocks=st.integers(0, 2),
)
def test_each_row_attends_to_its_own_positions(kernel, positions, heads, queries, window, scale, shared_blocks):
    torch.manual_seed(0)
    rows, blocks = len(positions), max(positions) // BLOCK + 1
    values = torch.randn(rows + 1, heads, BLOCKS, BLOCK, DIM)
    keys = kernel.key_store(torch.randn_like(values))
    for store in (keys, values):
        store[1:, :, :shared_blocks] = store[0, :, :shared_blocks]
    sources = torch.where(torch.arange(blocks) < shared_blocks, 0, torch.arange(rows)[:, None])
    query = torch.randn(rows, heads, queries, DIM)
    mask = causal_mask(torch.tensor(positions), blocks * BLOCK, window, query.dtype)[:, None, None]

    found = kernel(sources)(query, keys, values, mask, scale)

    for row, position in enumerate(positions):
        expected = naive(query[row], keys[row], values[row], position, window, scale or DIM**-0.5)
        assert (found[row] - expected).abs().max() < 1e-4
