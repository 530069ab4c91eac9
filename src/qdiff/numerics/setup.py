"""A setup, `NUMERICS[+deq|+deq16][@DEVICE]`: how a model is to be run."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, cast

from qdiff.errors import QdiffError
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.rules import Numerics

Form = Literal["packed", "deq", "deq16"]
DEVICES = ("cpu", "cuda", "webgpu", "metal", "vulkan")
# In candle's order: the first that is set wins.
CANDLE_SWITCHES: dict[str, Form] = {
    "CANDLE_DEQUANTIZE_ALL": "deq",
    "CANDLE_DEQUANTIZE_ALL_F16": "deq16",
}


@dataclass(frozen=True)
class Setup:
    numerics: Numerics
    form: Form = "packed"
    device: str = "cpu"
    switch: str | None = None  # The environment variable that chose the form, if one did.

    @classmethod
    def parse(cls, text: "str | Setup") -> "Setup":
        if isinstance(text, Setup):
            return text
        rest, at, device = text.partition("@")
        name, plus, form = rest.partition("+")
        setup = cls(
            NUMERICS[_choose("numerics", name, NUMERICS)],
            cast(Form, _choose("form", form, ("deq", "deq16"))) if plus else "packed",
            _choose("device", device, DEVICES) if at else "cpu",
        )
        if setup.device != "cpu" and not name.startswith(("exact", "f32")):
            raise QdiffError(
                f"{name} runs on the CPU only. Drop @{device}, or run exact or f32 there."
            )
        if name.startswith("candle-") and not plus:
            for switch, switched in CANDLE_SWITCHES.items():
                if os.environ.get(switch, "") not in ("", "0"):
                    return replace(setup, form=switched, switch=switch)
        return setup

    @property
    def is_exact(self) -> bool:
        return self.numerics.arithmetic == "exact"

    @property
    def emulated(self) -> bool:
        return self.numerics.emulates is not None

    def __str__(self) -> str:
        form = "" if self.form == "packed" else f"+{self.form}"
        return self.numerics.name + form + ("" if self.device == "cpu" else f"@{self.device}")


def _choose(kind: str, name: str, choices: Iterable[str]) -> str:
    if name in choices:
        return name
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise QdiffError(f"unknown {kind} {name!r}. {hint}Choose from {', '.join(choices)}.")
