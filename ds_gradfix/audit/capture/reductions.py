"""How often and when each parameter has been reduced. It is noted in every step, so a known bucket costs one lookup."""

from __future__ import annotations

_MODULUS = 2**31 - 1
_MOST_KEYS_HELD = 2**15  # a model that routes its batches may never fill the same bucket twice


class Reductions:
    """A parameter's moment is its place among all reductions. The sum of their squares stands for their order."""

    def __init__(self) -> None:
        self._moment = self._keys_held = 0
        self._by_bucket: dict[tuple[int, ...], list[int]] = {}  # the count, sum and sum of squares of its first moments
        self._by_key: dict[int, tuple[int, int]] = {}

    def note(self, bucket: tuple[int, ...]) -> None:
        """`bucket` has the keys of its parameters, in order."""
        if (sums := self._by_bucket.get(bucket)) is None:
            if self._keys_held > _MOST_KEYS_HELD:
                self._spread_over_keys()
            sums = self._by_bucket[bucket] = [0, 0, 0]
            self._keys_held += len(bucket)
        sums[0] += 1
        sums[1] += self._moment
        sums[2] += self._moment**2
        self._moment += len(bucket)

    def by_key(self) -> dict[int, tuple[int, int]]:
        """The count, and a number for the moments. Neither depends on where the buckets end."""
        self._spread_over_keys()
        return self._by_key

    def _spread_over_keys(self) -> None:
        for bucket, (times, firsts, squares) in self._by_bucket.items():
            for place, key in enumerate(bucket):
                count, moments = self._by_key.get(key, (0, 0))
                moments += squares + 2 * place * firsts + times * place**2
                self._by_key[key] = count + times, moments % _MODULUS
        self._by_bucket, self._keys_held = {}, 0
