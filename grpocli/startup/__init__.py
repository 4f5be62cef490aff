"""From flags to the parts of a run: check everything first, then build."""
