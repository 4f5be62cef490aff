"""The training loop, evaluating alone, and how either ends."""
