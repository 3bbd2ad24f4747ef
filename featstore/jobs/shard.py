"""One of several jobs that share out the same items."""

from typing import NamedTuple

from featstore.errors import UsageError


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def of(cls, shard: "tuple[int, int] | str | None") -> "Shard":
        """K may count from 0 or from 1, since N/N is the same shard as 0/N."""
        try:
            number, total = map(
                int, shard.split("/") if isinstance(shard, str) else shard or (0, 1)
            )
        except (TypeError, ValueError):
            number = total = -1
        if not 0 <= number <= total or total < 1:
            raise UsageError(f"a shard is K/N with K from 0 to N, such as 3/16, not {shard!r}.")
        return cls(number % total, total)
