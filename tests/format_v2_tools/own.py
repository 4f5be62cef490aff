def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def checksum(completions, **_):
    return [sum(text.encode()) % 7 / 7 for text in completions]
