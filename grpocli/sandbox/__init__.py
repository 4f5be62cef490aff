"""Runs the Python code that a model writes, confined and limited."""
