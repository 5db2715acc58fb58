"""Selects options from a variant or a word list.

Released versions' seeds depend on the number and order of the draws in these functions.
"""

import heapq
import math
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from kgen.recipes.prompts.wildcard_syntax import Option

type UniformSampler = Callable[[], float]  # Returns a uniform sample in [0, 1).


class OptionPool:
    """The options that have a positive weight."""

    def __init__(self, options: Iterable[Option]) -> None:
        self.options = tuple(option for option in options if option.weight)

    @cached_property
    def _cumulative_weights(self) -> Sequence[float]:
        if all(option.weight == 1 for option in self.options):
            return range(1, len(self.options) + 1)
        return list(accumulate(option.weight for option in self.options))

    def sample_by_rank(self, count: int, draw: UniformSampler) -> list[str]:
        """Sample without replacement with one draw per option (Efraimidis and Spirakis, 2006)."""
        ranked_options = [(-(draw() ** (1 / weight)), text) for text, weight in self.options]
        return [text for _, text in heapq.nsmallest(count, ranked_options)]

    def sample_by_bisection(self, count: int, draw: UniformSampler) -> list[str]:
        """Sample without replacement with one draw per result, whatever the pool's size."""
        cumulative = self._cumulative_weights
        texts = []
        selected_indices: list[int] = []
        remaining_weight = cumulative[-1]
        for _ in range(min(count, len(cumulative))):
            target = draw() * remaining_weight
            for index in selected_indices:
                if target >= (cumulative[index - 1] if index else 0):
                    target += self.options[index].weight
            index = min(bisect_right(cumulative, target), len(cumulative) - 1)
            # A repeated index results only from a rounding error.
            while index in selected_indices:
                index = (index + 1) % len(cumulative)
            insort(selected_indices, index)
            remaining_weight -= self.options[index].weight
            texts.append(self.options[index].text)
        return texts

    def select_cyclically(self, counts: range, position: int) -> tuple[list[str], int]:
        """Return permutation number `position`, shortest first, and the completed cycle count."""
        size = len(self.options)
        cycle_length = 0
        counts = range(min(counts[0], size), min(counts[-1], size) + 1)
        for count in counts:
            cycle_length += math.perm(size, count)
            if cycle_length > position:
                break
        cycle_count, rank = divmod(position, cycle_length)
        for count in counts:
            if rank < (permutation_count := math.perm(size, count)):
                break
            rank -= permutation_count
        offsets = []  # The Lehmer code of `rank`, least significant digit first.
        for radix in range(size - count + 1, size + 1):
            rank, offset = divmod(rank, radix)
            offsets.append(offset)
        candidates = list(range(max(offsets, default=0) + count)) if count > 1 else None
        indices = [candidates.pop(offset) if candidates else offset for offset in reversed(offsets)]
        return [self.options[index].text for index in indices], cycle_count
