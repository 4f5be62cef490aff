"""Pictures as a model reads them: their tokens, their features, and their place in a forward pass."""
