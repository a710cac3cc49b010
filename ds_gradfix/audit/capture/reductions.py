"""Records how often and in which order ZeRO reduces the parameters."""

_MODULUS = 2**31 - 1
_MOST_KEYS_HELD = 2**15  # A model that routes its batches may never fill the same bucket twice.


class Reductions:
    """Numbers all reductions in turn. The sum of a parameter's squared positions then stands for their order.

    It runs in every step, so it keeps its sums by bucket, and a known bucket costs one lookup.
    """

    def __init__(self) -> None:
        self._position = self._keys_held = 0
        # A bucket has the count, the sum and the sum of squares of the positions at which it has begun.
        self._by_bucket: dict[tuple[int, ...], list[int]] = {}
        self._by_key: dict[int, tuple[int, int]] = {}

    def note(self, bucket: tuple[int, ...]) -> None:
        """`bucket` has the keys of its parameters, in order."""
        if (sums := self._by_bucket.get(bucket)) is None:
            if self._keys_held > _MOST_KEYS_HELD:
                self._spread_over_keys()
            sums = self._by_bucket[bucket] = [0, 0, 0]
            self._keys_held += len(bucket)
        sums[0] += 1
        sums[1] += self._position
        sums[2] += self._position**2
        self._position += len(bucket)

    def by_key(self) -> dict[int, tuple[int, int]]:
        """Return each parameter's count and sum of squared positions. Neither depends on where the buckets end."""
        self._spread_over_keys()
        return self._by_key

    def _spread_over_keys(self) -> None:
        for bucket, (times, firsts, squares) in self._by_bucket.items():
            for place, key in enumerate(bucket):
                count, total = self._by_key.get(key, (0, 0))
                total += squares + 2 * place * firsts + times * place**2
                self._by_key[key] = count + times, total % _MODULUS
        self._by_bucket, self._keys_held = {}, 0
