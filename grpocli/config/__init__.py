"""Flags: their declarations, presets, checks, help and the memory planner. Imports nothing heavy."""
