"""Every method written straight from its formula: padded forward passes, Python loops, no shared code."""

import copy
import math
import statistics
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def load(path):
    """A copy of its own for each caller."""
    return copy.deepcopy(shared(path))


def shared(path):
    """For callers that leave the model as it is. The folder is read again only if it has changed."""
    return _load(str(path), tuple(each.stat().st_mtime_ns for each in Path(path).glob("*")))


@lru_cache(16)
def _load(path, _modification_times):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def _padded(pairs):
    """A row for each prompt and its response, with at least two tokens of padding."""
    rows = [[*prompt, *response] for prompt, response in pairs]
    width = max(map(len, rows)) + 2
    return {
        "input_ids": torch.tensor([row + [0] * (width - len(row)) for row in rows]),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
    }


def _before_each_token(outputs, pairs):
    return [row[len(prompt) - 1 :][: len(response)] for row, (prompt, response) in zip(outputs, pairs, strict=True)]


def _logits(model, pairs):
    return _before_each_token(model(**_padded(pairs)).logits, pairs)


def _table(logits, temperature, kept=None):
    """Every token's log-prob at each position of the response; with `kept`, normalised over those."""
    logits = logits / temperature
    return (logits if kept is None else logits.masked_fill(~kept, -1e9)).log_softmax(-1)


def _chosen(table, response):
    return table[range(len(response)), list(response)]


def tables(model, prompt, response, temperature):
    return _table(*_logits(model, [(prompt, response)]), temperature)


def logprobs_of_each(model, pairs, temperature):
    logits = _logits(model, pairs)
    return [_chosen(_table(each, temperature), response) for each, (_, response) in zip(logits, pairs, strict=True)]


def logprobs(model, prompt, response, temperature):
    return logprobs_of_each(model, [(prompt, response)], temperature)[0]


def _kept_tokens(flags, logits, response):
    if not flags["renormalise"]:
        return None
    probabilities = _table(logits, flags["temperature"]).exp()
    kept = torch.zeros_like(probabilities, dtype=torch.bool)
    for t, row in enumerate(probabilities.tolist()):
        ranked = sorted(range(len(row)), key=lambda token: -row[token])[: flags["top_k"]]
        mass = 0.0
        for token in ranked:
            kept[t, token] = mass < flags["top_p"] * sum(row[each] for each in ranked)
            mass += row[token]
        kept[t, response[t]] = True
    return kept


def _values(critic, pairs):
    backbone, head = critic
    return _before_each_token(head(backbone(**_padded(pairs)).last_hidden_state)[..., 0], pairs)


def pass_at_k_advantages(passed, k):
    n, c = len(passed), sum(passed)
    if n <= k:
        return [0.0] * n
    chance = 1 - math.comb(n - c, k) / math.comb(n, k)
    s = math.sqrt(chance * (1 - chance)) + 1e-6
    return [
        (1 - chance) / s if right else (1 - chance - math.comb(n - c - 1, k - 1) / math.comb(n - 1, k - 1)) / s
        for right in passed
    ]


def group_advantages(rewards, kind, k=None):
    """None is a response with no reward. Under pass_at_k, `rewards` are whether each response is correct."""
    if None in rewards:
        others = iter(group_advantages([each for each in rewards if each is not None], kind, k))
        return [0.0 if reward is None else next(others) for reward in rewards]
    if kind == "pass_at_k":
        return pass_at_k_advantages(rewards, k)
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    if kind == "leave_one_out":
        return [reward - statistics.mean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]
    scale = {"standardised": statistics.stdev(rewards) + 1e-6, "maxrl": statistics.mean(rewards) + 1e-6}.get(kind, 1)
    return [(reward - statistics.mean(rewards)) / scale for reward in rewards]


def gae(rewards, state_values, gamma, lam):
    following = [*state_values[1:], 0.0]
    errors = [r + gamma * after - before for r, before, after in zip(rewards, state_values, following, strict=True)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


def _row(flags, pair, response, logits):
    """Its lists are over the sampled tokens, whose places are `trained`.

    `logits` are those of the old policy, the reference and the teacher.
    """
    trajectory = response.trajectory
    trained = [t for t in range(len(pair[1])) if trajectory.loss_mask[t]]
    kept = _kept_tokens(flags, logits[0], pair[1])
    old, ref, teacher = (_chosen(_table(each, flags["temperature"], kept), pair[1])[trained] for each in logits)
    rewards = (-flags["kl_penalty_coef"] * (old - ref)).tolist()
    rewards[-1] += response.score.reward
    q = [
        mine if math.isnan(given) else given
        for mine, given in zip(old.tolist(), [trajectory.logprobs[t] for t in trained], strict=True)
    ]
    scores = {"old": old, "ref": ref, "teacher": teacher, "q": q, "rewards": rewards}
    return scores | {"pair": pair, "trained": trained, "kept": kept, "response": response}


def _outcome(flags, row):
    score = row["response"].score
    if not score.is_scored:
        return None
    return score.reason == "correct" if flags["advantage"] == "pass_at_k" else sum(row["rewards"])


def pairs_of(group):
    return [(group.prompt.token_ids.tolist(), each.trajectory.token_ids.tolist()) for each in group.responses]


@torch.no_grad()
def _rows(flags, groups, old_model, frozen, critic):
    rows = []
    for group in groups:
        pairs = pairs_of(group)
        logits = zip(*(_logits(model, pairs) for model in (old_model, *frozen)), strict=True)
        members = [_row(flags, *each) for each in zip(pairs, group.responses, logits, strict=True)]
        outcomes = group_advantages([_outcome(flags, row) for row in members], flags["advantage"], flags["pass_k"])
        steps = [step for response in group.responses for step in response.score.steps]
        step_scores = iter(group_advantages([step.reward for step in steps], "standardised") if steps else ())
        for row, outcome in zip(members, outcomes, strict=True):
            row["group_tokens"] = sum(len(each["old"]) for each in members)
            row["outcome"] = [outcome] * len(row["old"])
            if flags["advantage"] == "gae":
                row["values"] = _values(critic, [row["pair"]])[0][row["trained"]].tolist()
                row["outcome"] = gae(row["rewards"], row["values"], flags["gamma"], flags["lam"])
                if not row["response"].score.is_scored:
                    row["outcome"] = [0.0] * len(row["old"])
                row["returns"] = [a + v for a, v in zip(row["outcome"], row["values"], strict=True)]
            scored = [(step.last_token, next(step_scores)) for step in row["response"].score.steps]
            row["process"] = [sum(score for end, score in scored if end >= t) for t in row["trained"]]
        rows += members
    rewarded = [row for row in rows if row["response"].score.is_scored]
    if flags["advantage"] == "batch_standardised":
        scale = statistics.stdev(row["outcome"][0] for row in rewarded) + 1e-6
        for row in rows:
            row["outcome"] = [a / scale for a in row["outcome"]]
    if flags["whiten_adv"]:
        whitened = iter(group_advantages([a for row in rewarded for a in row["outcome"]], "standardised"))
        for row in rewarded:
            row["outcome"] = [next(whitened) for _ in row["outcome"]]
    return rows


def _corrections(flags, row):
    us = [math.exp(old - q) for old, q in zip(row["old"].tolist(), row["q"], strict=True)]
    kind, cap, product = flags["sampler_correction"], flags["tis_c"], math.prod(us)
    if cap is None or flags["surrogate"] == "dppo":
        return [1] * len(us)
    default = "0.99,1.01" if kind == "geometric_mask" else "0.5,5"
    low, high = map(float, (flags["correction_band"] or default).split(","))
    return [
        {
            "token_truncate": min(u, cap),
            "token_mask": u if low <= u <= high else 0,
            "sequence_truncate": min(product, cap),
            "sequence_mask": product if product <= cap else 0,
            "geometric_mask": u if low <= product ** (1 / len(us)) <= high else 0,
        }[kind]
        for u in us
    ]


def _objective(flags, ratio, logprob, advantage, q):
    low, high = flags["epsilon"], flags["epsilon_high"] or flags["epsilon"]
    tau = 1.0 if advantage > 0 else 1.05
    moved = logprob.exp().item() - math.exp(q)
    is_dropped = (advantage > 0 and moved > high) or (advantage < 0 and moved < -low)
    objective = {
        "clipped": lambda: min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage),
        "cispo": lambda: min(ratio.item(), 1 + high) * advantage * logprob,
        "reinforce": lambda: advantage * logprob,
        "sapo": lambda: advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)),
        "dppo": lambda: (not is_dropped) * advantage * logprob.exp() / math.exp(q),
    }[flags["surrogate"]]()
    return max(objective, flags["dual_clip"] * advantage) if flags["dual_clip"] and advantage < 0 else objective


def _losses(flags, rows, model, critic):
    policy_loss, value_loss, clipped = 0.0, 0.0, 0
    low, high = 1 - flags["epsilon"], 1 + (flags["epsilon_high"] or flags["epsilon"])
    pairs = [row["pair"] for row in rows]
    values = _values(critic, pairs) if flags["advantage"] == "gae" else [None] * len(rows)
    for row, logits, row_values in zip(rows, _logits(model, pairs), values, strict=True):
        if flags["ignore_no_eos"] and row["response"].truncated:
            continue
        weight = {
            "sequence": 1 / (len(rows) * len(row["old"])),
            "constant": 1 / (len(rows) * flags["generate_max_length"]),
            "token": 1 / sum(len(each["old"]) for each in rows),
            "prompt": 1 / (len(rows) / flags["num_samples"] * row["group_tokens"]),
        }[flags["loss_aggregation"]]
        table = _table(logits, flags["temperature"], row["kept"])
        current = _chosen(table, row["pair"][1])[row["trained"]]
        entropies = -(table.exp() * table).sum(-1)[row["trained"]]
        estimates = None if row_values is None else row_values[row["trained"]]
        for t, correction in enumerate(_corrections(flags, row)):
            advantage = flags["outcome_weight"] * row["outcome"][t] + flags["process_reward_weight"] * row["process"][t]
            if flags["teacher"]:
                advantage += flags["distill_coef"] * (row["teacher"][t] - row["old"][t]).item()
            by_sequence = flags["importance_sampling_level"] == "sequence"
            ratio = ((current - row["old"]).mean() if by_sequence else current[t] - row["old"][t]).exp()
            if by_sequence and flags["tis_c"] is not None:
                # Factors that differ by token need the paper's GSPO-token form.
                ratio = ratio.detach() * current[t].exp() / current[t].exp().detach()
            objective = _objective(flags, ratio, current[t], advantage, row["q"][t])
            clipped += (advantage > 0 and ratio > high) or (advantage < 0 and ratio < low)
            policy_loss += -weight * correction * objective
            if flags["beta"]:
                gap = row["ref"][t] - current[t]
                kl = (gap.exp() - gap - 1) * (ratio if flags["kl_estimator"] == "k3_ratio" else 1)
                policy_loss += weight * flags["beta"] * kl
            if flags["entropy_coef"]:
                policy_loss -= weight * flags["entropy_coef"] * entropies[t]
            if estimates is not None:
                old, target, room = row["values"][t], row["returns"][t], flags["cliprange_value"]
                worst = max((estimates[t] - target) ** 2, (estimates[t].clamp(old - room, old + room) - target) ** 2)
                value_loss += flags["vf_coef"] * weight * 0.5 * worst
    return policy_loss, value_loss, int(clipped)


def gradients(flags, groups, updates, snapshots):
    """For each update (its responses' places, and the weights it started from), the gradients and the clip count."""
    model, critic = load(flags["pretrain"]), None
    frozen = [shared(flags[name] or flags["pretrain"]) for name in ("ref_pretrain", "teacher")]
    named = {f"policy/model.{name}": each for name, each in model.named_parameters()}
    if flags["advantage"] == "gae":
        critic = (copy.deepcopy(model.base_model), torch.nn.Linear(model.config.hidden_size, 1))
        named |= {f"critic/model.{name}": each for name, each in critic[0].named_parameters()}
        named |= {f"critic/value_head.{name}": each for name, each in critic[1].named_parameters()}
    results, rows = [], None
    for keys, snapshot in zip(updates, snapshots, strict=True):
        for name, parameter in named.items():
            parameter.data, parameter.grad = snapshot[name].clone(), torch.zeros_like(parameter)
        rows = rows or _rows(flags, groups, model, frozen, critic)
        policy_loss, value_loss, clipped = _losses(flags, [rows[key] for key in keys], model, critic)
        (policy_loss + value_loss).backward()
        results.append(({name: parameter.grad for name, parameter in named.items()}, clipped))
    return results
