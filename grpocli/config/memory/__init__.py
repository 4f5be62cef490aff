"""The memory plan: a model of what a run needs, and the choices and advice that follow from it."""
