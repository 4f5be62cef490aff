"""Worked solutions in the model's own tokens: whole ones for --preset sft, and their openings for --hints."""
