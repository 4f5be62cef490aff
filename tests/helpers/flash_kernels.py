"""Flash attention's kernels written from their definitions, so that the code around them runs on a CPU."""

import torch


def varlen_2_11(query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size):
    """Flash attention by its definition: the causal mask ends at each sequence's last key."""
    assert query.shape[1] == key.shape[1]
    assert (query_starts.diff().max(), key_starts.diff().max(), window_size[1]) == (most_queries, most_keys, 0)
    outputs = []
    for index in range(len(query_starts) - 1):
        queries = query[query_starts[index] : query_starts[index + 1]]
        keys, values = (each[key_starts[index] : key_starts[index + 1]] for each in (key, value))
        places = torch.arange(len(keys), device=key.device)
        back = places[-len(queries) :, None] - places
        hidden = (back < 0) | (back > window_size[0] if window_size[0] >= 0 else False)
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values))
    return torch.cat(outputs)


def varlen_2_13(query, key, value, *sizes, enable_gqa, **options):
    assert enable_gqa
    assert key.shape[1] < query.shape[1]
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    return varlen_2_11(query, key, value, *sizes, **options)


def flash_forward(query, key, value, query_starts, key_starts, *, scale, window_size_left, seqused_k, **_):
    """Each sequence reads only the first `seqused_k` of its keys."""
    outputs = []
    for queries, start, length in zip(query, key_starts[:-1].tolist(), seqused_k.tolist(), strict=True):
        first = max(0, length - 1 - window_size_left) if window_size_left >= 0 else 0
        keys, values = (each[start + first : start + length, 0] for each in (key, value))
        outputs.append((queries @ keys.T * scale).softmax(dim=-1) @ values)
    return (torch.stack(outputs),)
