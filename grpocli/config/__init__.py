"""Flags: their declarations, presets, checks and the printed plan. Imports nothing heavy."""
