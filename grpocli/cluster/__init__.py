"""Processes, devices, collectives and signals."""
