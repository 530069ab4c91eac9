"""One stored output for each test and device."""

import hashlib
import json
import platform
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import shared_length
from qdiff.errors import QdiffError
from qdiff.reports.terminal.diagnosis import plain_text
from qdiff.runs.containers import read_container, write_container
from qdiff.runs.run import Run
from qdiff.storage import replacing
from qdiff.testing.assertions import ModelOrJudge, as_array, diagnose_output, judge_of

VERSION = 1
UPDATE = "--qdiff-update"
EXCERPT = 30


@dataclass
class ExpectedOutput:
    folder: Path
    test: str
    update: bool
    _calls: Counter[str] = field(default_factory=Counter)

    def __call__(
        self,
        output: Any,
        device: object = None,
        *,
        atol: float = 0.0,
        model: ModelOrJudge | None = None,
        prompt: Any = None,
    ) -> None:
        """Assert that `output` (text, ids or floats) is what this device gave before.

        With `model` and `prompt`, a failure has the new output's diagnosis. For logits, `prompt`
        is every id that was fed.
        """
        __tracebackhide__ = True
        if (model is None) != (prompt is None):
            raise QdiffError("a diagnosis needs both the model and the prompt. Give both.")
        name = _device_name(device or getattr(output, "device", "cpu"))
        value = output if isinstance(output, str) else as_array(output)
        if not isinstance(value, str) and value.dtype.kind not in "iuf":
            raise QdiffError(f"cannot store {type(output).__name__}. Give text, ids or floats.")
        is_floats = not isinstance(value, str) and value.dtype.kind == "f"

        self._calls[name] += 1
        again = f".{self._calls[name]}" if self._calls[name] > 1 else ""
        ending = "safetensors" if is_floats else "json"
        path = self.folder / f"{_file_name(self.test)}{again}.{_file_name(name)}.{ending}"
        if self.update:
            _write(path, value)
            return
        if not path.exists():
            raise AssertionError(
                f"No output is stored for {name}. Run pytest {UPDATE} to write {path}."
            )
        if not (difference := _difference(value, _read(path), atol)):
            return
        message = f"The output on {name} has changed: {difference}.\n"
        message += f"If it is right, run pytest {UPDATE} to replace {path}."
        if model is not None:
            judge = judge_of(model, None)
            if is_floats:
                found = judge.diagnose(Run(as_array(prompt), as_array(value), followed=True))
            else:
                found = diagnose_output(value, prompt, judge)
            message += f"\n\nThe new output: {plain_text(found)}"
        raise AssertionError(message)


def _device_name(device: object) -> str:
    """Arm and x86 round differently, so "cpu" alone does not name a device."""
    machine = platform.machine().lower().replace("aarch64", "arm64")
    return f"cpu-{machine}" if str(device) == "cpu" else str(device).removesuffix(":0")


def _file_name(name: str) -> str:
    """A name that is distinct on every file system, those that ignore case among them."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:80].strip("-")
    return (
        name if plain == name else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    )


def _write(path: Path, value: Any) -> None:
    if path.suffix == ".safetensors":
        write_container(path, {"output": value}, {"version": str(VERSION)})
        return
    stored = {"version": VERSION, "output": value if isinstance(value, str) else value.tolist()}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(stored) + "\n", encoding="utf-8")


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".json":
            stored = json.loads(path.read_bytes())
        else:
            arrays, notes = read_container(path) or ({}, {})
            stored = {**arrays, **notes}
        version, output = str(stored["version"]), stored.get("output")
    except (OSError, ValueError, KeyError, TypeError):
        raise QdiffError(f"{path} is damaged. Restore it, or run pytest {UPDATE}.") from None
    if version != str(VERSION):
        raise QdiffError(f"{path} has the unknown format version {version:.20}. Upgrade qdiff.")
    return output


def _difference(new: Any, old: Any, atol: float) -> str | None:
    if isinstance(new, str) != isinstance(old, str):
        return "one is text, and the other is not"
    if isinstance(new, str) or (new.dtype.kind != "f" and new.ndim == np.ndim(old) == 1):
        new, unit = (new, "character") if isinstance(new, str) else (new.tolist(), "token")
        if new == old:
            return None
        at = shared_length(new, old)
        now, before = (x[at : at + EXCERPT] for x in (new, old))
        return f"from {unit} {at + 1} it is {now!r}, and was {before!r}"
    if new.shape != np.shape(old):
        return f"its shape is {new.shape}, and was {np.shape(old)}"
    with np.errstate(invalid="ignore"):
        largest = np.where(new == old, 0, np.abs(new.astype(np.float64) - old)).max(initial=0)
    return None if largest <= atol else f"it differs by up to {largest:.3g}, and atol is {atol:g}"
