"""Map a frame sequence to another length, keeping its first and last frames."""


def get_nearest_indices(source_count: int, target_count: int) -> list[int]:
    """Return the index of the source frame that each target frame shows."""
    step = (source_count - 1) / max(target_count - 1, 1)
    return [int(index * step + 0.5) for index in range(target_count)]
