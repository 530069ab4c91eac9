"""The Python call behind `--html`."""

import os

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
    if isinstance(result, Quality):
        document = quality_page(result)
    elif model is None:
        raise QdiffError("the page shows tokens as text. Give the model too.")
    else:
        file = open_model(model)
        if isinstance(result, Comparison):
            document = comparison_page(result, file)
        else:
            document = diagnosis_page(result, file, run)
    write_page(path, document)
