def format_count(count: int, noun: str) -> str:
    """Return `1 vote` or `2 votes`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
