"""Samplers, and the collection of graded groups from them."""
