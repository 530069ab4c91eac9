"""What a check has to say of a run, and whose fault that is."""

from dataclasses import dataclass
from typing import Literal

Culprit = Literal["template", "engine", "file"]


@dataclass(frozen=True)
class Remark:
    words: str
    is_bug: bool = False  # of the engine's
    culprit: Culprit | None = None
    cure: str | None = None  # where the usual one for its cause does not apply
