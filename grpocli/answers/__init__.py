"""The built-in grader: find a response's answer and compare it with the gold."""
