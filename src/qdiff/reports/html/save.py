"""The Python call behind `--html`."""

import os
from pathlib import Path

from qdiff.comparison.results import Comparison
from qdiff.diagnosis.results import Diagnosis
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.quality.results import Quality
from qdiff.reports.html.comparison import comparison_page
from qdiff.reports.html.diagnosis import diagnosis_page
from qdiff.reports.html.page import write_page
from qdiff.reports.html.quality import quality_page
from qdiff.runs.run import Run
from qdiff.sources import open_model
from qdiff.storage import require_output


def save_html(
    result: Diagnosis | Comparison | Quality,
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | ModelFile | None = None,
    run: Run | None = None,
) -> None:
    """Write one self-contained page.

    A diagnosis and a comparison need their `model`, to show tokens as text. With its `run`, a
    diagnosis also shows the prompt and the engine.
    """
    file = None if model is None else open_model(model)
    runs = [side.run for side in result.runs] if isinstance(result, Comparison) else [run]
    inputs = [each.path for each in runs if each and each.path]
    require_output(Path(path), [*inputs, *(file.paths if file else ())])
    if isinstance(result, Quality):
        document = quality_page(result)
    elif file is None:
        raise QdiffError("the page shows tokens as text. Give the model too.")
    elif isinstance(result, Comparison):
        document = comparison_page(result, file)
    else:
        document = diagnosis_page(result, file, run)
    write_page(path, document)
