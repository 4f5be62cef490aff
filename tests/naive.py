"""Every method written straight from its formula: padded forward passes, Python loops, no shared code."""

import copy
import math
import statistics

import torch
from transformers import AutoModelForCausalLM


def load(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def _padded(prompt, response):
    ids = torch.tensor([[*prompt, *response, 0, 0]])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < len(prompt) + len(response))[None].long()}


def logprobs(model, prompt, response, temperature):
    table = (model(**_padded(prompt, response)).logits[0] / temperature).log_softmax(-1)
    return torch.stack([table[len(prompt) - 1 + t, token] for t, token in enumerate(response)])


def values(critic, prompt, response):
    backbone, head = critic
    hidden = backbone(**_padded(prompt, response)).last_hidden_state[0]
    return head(hidden)[len(prompt) - 1 : len(prompt) - 1 + len(response), 0]


def group_advantages(rewards, kind):
    if max(rewards) == min(rewards):
        return [0.0] * len(rewards)
    if kind == "leave_one_out":
        return [reward - statistics.mean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]
    scale = statistics.stdev(rewards) + 1e-6 if kind == "standardised" else 1
    return [(reward - statistics.mean(rewards)) / scale for reward in rewards]


def gae(rewards, state_values, gamma, lam):
    following = [*state_values[1:], 0.0]
    errors = [r + gamma * after - before for r, before, after in zip(rewards, state_values, following, strict=True)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


def _rows(flags, groups, old_model, reference, critic):
    rows = []
    for group in groups:
        members = []
        for response in group.responses:
            pair = group.prompt.token_ids.tolist(), response.completion.token_ids.tolist()
            old, ref = (logprobs(model, *pair, flags["temperature"]).detach() for model in (old_model, reference))
            rewards = (-flags["kl_penalty_coef"] * (old - ref)).tolist()
            rewards[-1] += response.score.reward
            members.append({"pair": pair, "old": old, "ref": ref, "rewards": rewards, "response": response})
        outcomes = group_advantages([sum(row["rewards"]) for row in members], flags["advantage"])
        steps = [step for response in group.responses for step in response.steps]
        step_scores = iter(group_advantages([step.reward for step in steps], "standardised") if steps else ())
        for row, outcome in zip(members, outcomes, strict=True):
            row["outcome"] = [outcome] * len(row["old"])
            if flags["advantage"] == "gae":
                row["values"] = values(critic, *row["pair"]).tolist()
                row["outcome"] = gae(row["rewards"], row["values"], flags["gamma"], flags["lam"])
                row["returns"] = [a + v for a, v in zip(row["outcome"], row["values"], strict=True)]
            scored = [(step.last_token, next(step_scores)) for step in row["response"].steps]
            row["process"] = [sum(score for end, score in scored if end >= t) for t in range(len(row["old"]))]
        rows += members
    if flags["whiten_adv"]:
        whitened = iter(group_advantages([a for row in rows for a in row["outcome"]], "standardised"))
        for row in rows:
            row["outcome"] = [next(whitened) for _ in row["outcome"]]
    return rows


def _losses(flags, rows, model, critic):
    policy_loss, value_loss, clipped = 0.0, 0.0, 0
    low, high = 1 - flags["epsilon"], 1 + (flags["epsilon_high"] or flags["epsilon"])
    for row in rows:
        completion, length = row["response"].completion, len(row["old"])
        if flags["ignore_no_eos"] and completion.truncated:
            continue
        weight = {
            "sequence": 1 / (len(rows) * length),
            "constant": 1 / (len(rows) * flags["generate_max_length"]),
            "token": 1 / sum(len(each["old"]) for each in rows),
        }[flags["loss_aggregation"]]
        current = logprobs(model, *row["pair"], flags["temperature"])
        estimates = values(critic, *row["pair"]) if "values" in row else None
        trained = [t for t in range(length) if completion.loss_mask is None or completion.loss_mask[t]]
        for t in trained:
            advantage = flags["outcome_weight"] * row["outcome"][t] + flags["process_reward_weight"] * row["process"][t]
            by_sequence = flags["importance_sampling_level"] == "sequence"
            ratio = ((current - row["old"])[trained].mean() if by_sequence else current[t] - row["old"][t]).exp()
            if by_sequence and flags["tis_c"] is not None:
                # Factors that differ by token need the paper's GSPO-token form.
                ratio = ratio.detach() * current[t].exp() / current[t].exp().detach()
            objective = {
                "clipped": min(ratio * advantage, ratio.clamp(low, high) * advantage),
                "cispo": min(ratio.item(), high) * advantage * current[t],
                "reinforce": advantage * current[t],
            }[flags["surrogate"]]
            clipped += (advantage > 0 and ratio > high) or (advantage < 0 and ratio < low)
            q = float(completion.logprobs[t])
            correction = (
                1 if flags["tis_c"] is None or math.isnan(q) else min(math.exp(row["old"][t] - q), flags["tis_c"])
            )
            gap = row["ref"][t] - current[t]
            kl = (gap.exp() - gap - 1) * (ratio if flags["kl_estimator"] == "k3_ratio" else 1)
            policy_loss += weight * (-correction * objective + flags["beta"] * kl)
            if estimates is not None:
                old, target, room = row["values"][t], row["returns"][t], flags["cliprange_value"]
                worst = max((estimates[t] - target) ** 2, (estimates[t].clamp(old - room, old + room) - target) ** 2)
                value_loss += flags["vf_coef"] * weight * 0.5 * worst
    return policy_loss, value_loss, int(clipped)


def gradients(flags, groups, updates, snapshots):
    """For each update (its responses' places, and the weights it started from), the gradients and the clip count."""
    model, reference = load(flags["pretrain"]), load(flags["ref_pretrain"] or flags["pretrain"])
    critic = (copy.deepcopy(model.base_model), torch.nn.Linear(model.config.hidden_size, 1))
    named = {f"policy/model.{name}": each for name, each in model.named_parameters()}
    if flags["advantage"] == "gae":
        named |= {f"critic/model.{name}": each for name, each in critic[0].named_parameters()}
        named |= {f"critic/value_head.{name}": each for name, each in critic[1].named_parameters()}
    results, rows = [], None
    for keys, snapshot in zip(updates, snapshots, strict=True):
        for name, parameter in named.items():
            parameter.data, parameter.grad = snapshot[name].clone(), torch.zeros_like(parameter)
        rows = rows or _rows(flags, groups, model, reference, critic)
        policy_loss, value_loss, clipped = _losses(flags, [rows[key] for key in keys], model, critic)
        (policy_loss + value_loss).backward()
        results.append(({name: parameter.grad for name, parameter in named.items()}, clipped))
    return results
