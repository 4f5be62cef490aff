"""Scheduling a step's responses on the samplers, and having them graded."""
