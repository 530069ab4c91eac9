"""Show, explain and remove the differences between engines that run the same GGUF.

Names load on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from qdiff.version import __version__ as __version__

if TYPE_CHECKING:
    from qdiff.comparison.compare import compare as compare
    from qdiff.comparison.demo import experiment as experiment
    from qdiff.comparison.results import Comparison as Comparison
    from qdiff.comparison.sensitivity import check as check
    from qdiff.diagnosis.judge import Judge as Judge
    from qdiff.diagnosis.judge import diagnose as diagnose
    from qdiff.diagnosis.results import Diagnosis as Diagnosis
    from qdiff.diagnosis.taps.reproducer import save_reproducer as save_reproducer
    from qdiff.engine.devices import devices as devices
    from qdiff.engine.generation import Generation as Generation
    from qdiff.engine.generation import Step as Step
    from qdiff.engine.model import Model as Model
    from qdiff.engine.model import load as load
    from qdiff.engine.qmatmul import QMatMul as QMatMul
    from qdiff.engine.session import Session as Session
    from qdiff.errors import QdiffError as QdiffError
    from qdiff.inspection.contents import inspect as inspect
    from qdiff.numerics.sampling import Sampling as Sampling
    from qdiff.numerics.scores import Score as Score
    from qdiff.quality.measure import measure_quality as measure_quality
    from qdiff.quality.results import Quality as Quality
    from qdiff.reports.html.save import save_html as save_html
    from qdiff.runs import Run as Run
    from qdiff.runs import load_run as load_run
    from qdiff.runs import record as record
    from qdiff.runs import replay as replay
    from qdiff.runs.verification import verify as verify
    from qdiff.sources import from_hub as from_hub
    from qdiff.speed.measure import bench as bench
    from qdiff.text.prompt import build_prompt as build_prompt

_HOMES = {
    "Diagnosis": "diagnosis.results",
    "Judge": "diagnosis.judge",
    "diagnose": "diagnosis.judge",
    "save_reproducer": "diagnosis.taps.reproducer",
    "Generation": "engine.generation",
    "Model": "engine.model",
    "QMatMul": "engine.qmatmul",
    "QdiffError": "errors",
    "Quality": "quality.results",
    "Sampling": "numerics.sampling",
    "Score": "numerics.scores",
    "Session": "engine.session",
    "Step": "engine.generation",
    "bench": "speed.measure",
    "build_prompt": "text.prompt",
    "from_hub": "sources",
    "load": "engine.model",
    "Run": "runs",
    "compare": "comparison.compare",
    "Comparison": "comparison.results",
    "check": "comparison.sensitivity",
    "experiment": "comparison.demo",
    "devices": "engine.devices",
    "inspect": "inspection.contents",
    "verify": "runs.verification",
    "load_run": "runs",
    "record": "runs",
    "save_html": "reports.html.save",
    "replay": "runs",
    "measure_quality": "quality.measure",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qdiff' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qdiff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
