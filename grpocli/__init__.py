"""Reinforcement learning on verifiable maths rewards with the GRPO family."""

__version__ = "0.3.0"
