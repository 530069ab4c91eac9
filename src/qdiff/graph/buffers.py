"""Lets values whose lives do not overlap share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def share_buffers(
    stages: Sequence[Sequence[Value]], size: Callable[[Value], Hashable], kept: Iterable[Value]
) -> dict[Value, Value]:
    """For each value, the first value that used its buffer.

    A stage lists all that it reads and writes. Values of equal `size` can take each other's place,
    and those in `kept` have a buffer to themselves.
    """
    homes = {value: value for value in kept}
    last_use = {value: index for index, stage in enumerate(stages) for value in stage}
    last_use |= dict.fromkeys(homes, len(stages))
    free: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for value in stage:
            if value not in homes:
                spare = free[size(value)]
                homes[value] = spare.pop() if spare else value
        for value in dict.fromkeys(stage):
            if last_use[value] == index:
                free[size(value)].append(homes[value])
    return homes
