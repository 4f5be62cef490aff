def checksum(completions):
    return [sum(text.encode()) % 10 / 10 for text in completions]
