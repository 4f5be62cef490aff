"""Every method written straight from its formula: padded forward passes, Python loops, no shared code."""

import copy
import math
import statistics
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def load(path):
    """A copy of its own for each caller. The folder is read again only if it has changed."""
    return copy.deepcopy(_load(str(path), tuple(each.stat().st_mtime_ns for each in Path(path).glob("*"))))


@lru_cache(16)
def _load(path, _modification_times):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def _padded(prompt, response):
    ids = torch.tensor([[*prompt, *response, 0, 0]])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < len(prompt) + len(response))[None].long()}


def tables(model, prompt, response, temperature, kept=None):
    """Every token's log-prob at each position of the response; with `kept`, normalised over those."""
    logits = model(**_padded(prompt, response)).logits[0, len(prompt) - 1 :][: len(response)] / temperature
    return (logits if kept is None else logits.masked_fill(~kept, -1e9)).log_softmax(-1)


def logprobs(model, prompt, response, temperature, kept=None):
    table = tables(model, prompt, response, temperature, kept)
    return torch.stack([table[t, token] for t, token in enumerate(response)])


def kept_tokens(flags, model, prompt, response):
    if not flags["renormalise"]:
        return None
    probabilities = tables(model, prompt, response, flags["temperature"]).detach().exp()
    kept = torch.zeros_like(probabilities, dtype=torch.bool)
    for t, row in enumerate(probabilities.tolist()):
        ranked = sorted(range(len(row)), key=lambda token: -row[token])[: flags["top_k"]]
        mass = 0.0
        for token in ranked:
            kept[t, token] = mass < flags["top_p"] * sum(row[each] for each in ranked)
            mass += row[token]
        kept[t, response[t]] = True
    return kept


def values(critic, prompt, response):
    backbone, head = critic
    hidden = backbone(**_padded(prompt, response)).last_hidden_state[0]
    return head(hidden)[len(prompt) - 1 : len(prompt) - 1 + len(response), 0]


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


def _row(flags, prompt, response, old_model, frozen):
    """Its lists are over the sampled tokens, whose places are `trained`."""
    trajectory = response.trajectory
    pair = prompt.token_ids.tolist(), trajectory.token_ids.tolist()
    trained = [t for t in range(len(pair[1])) if trajectory.loss_mask[t]]
    kept = kept_tokens(flags, old_model, *pair)
    old, ref, teacher = (
        logprobs(each, *pair, flags["temperature"], kept).detach()[trained] for each in (old_model, *frozen)
    )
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


def _rows(flags, groups, old_model, frozen, critic):
    rows = []
    for group in groups:
        members = [_row(flags, group.prompt, response, old_model, frozen) for response in group.responses]
        outcomes = group_advantages([_outcome(flags, row) for row in members], flags["advantage"], flags["pass_k"])
        steps = [step for response in group.responses for step in response.score.steps]
        step_scores = iter(group_advantages([step.reward for step in steps], "standardised") if steps else ())
        for row, outcome in zip(members, outcomes, strict=True):
            row["group_tokens"] = sum(len(each["old"]) for each in members)
            row["outcome"] = [outcome] * len(row["old"])
            if flags["advantage"] == "gae":
                row["values"] = values(critic, *row["pair"])[row["trained"]].tolist()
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
    for row in rows:
        if flags["ignore_no_eos"] and row["response"].truncated:
            continue
        weight = {
            "sequence": 1 / (len(rows) * len(row["old"])),
            "constant": 1 / (len(rows) * flags["generate_max_length"]),
            "token": 1 / sum(len(each["old"]) for each in rows),
            "prompt": 1 / (len(rows) / flags["num_samples"] * row["group_tokens"]),
        }[flags["loss_aggregation"]]
        table = tables(model, *row["pair"], flags["temperature"], row["kept"])[row["trained"]]
        current = torch.stack([table[t, row["pair"][1][place]] for t, place in enumerate(row["trained"])])
        estimates = values(critic, *row["pair"])[row["trained"]] if "values" in row else None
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
            gap = row["ref"][t] - current[t]
            kl = (gap.exp() - gap - 1) * (ratio if flags["kl_estimator"] == "k3_ratio" else 1)
            entropy = -(table[t].exp() * table[t]).sum()
            policy_loss += weight * (-correction * objective + flags["beta"] * kl - flags["entropy_coef"] * entropy)
            if estimates is not None:
                old, target, room = row["values"][t], row["returns"][t], flags["cliprange_value"]
                worst = max((estimates[t] - target) ** 2, (estimates[t].clamp(old - room, old + room) - target) ** 2)
                value_loss += flags["vf_coef"] * weight * 0.5 * worst
    return policy_loss, value_loss, int(clipped)


def gradients(flags, groups, updates, snapshots):
    """For each update (its responses' places, and the weights it started from), the gradients and the clip count."""
    model, *frozen = (load(flags[name] or flags["pretrain"]) for name in ("pretrain", "ref_pretrain", "teacher"))
    critic = (copy.deepcopy(model.base_model), torch.nn.Linear(model.config.hidden_size, 1))
    named = {f"policy/model.{name}": each for name, each in model.named_parameters()}
    if flags["advantage"] == "gae":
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
