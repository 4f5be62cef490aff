"""The run folder: its lock, checkpoints and saved models."""
