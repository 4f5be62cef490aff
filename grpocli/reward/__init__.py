"""Rewards: the grader's verdicts, plug-ins, step rewards and length shaping."""
