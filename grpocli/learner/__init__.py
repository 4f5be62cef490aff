"""From graded groups to weight updates."""
