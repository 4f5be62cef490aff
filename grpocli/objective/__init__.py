"""Advantages and losses as pure tensor functions."""
