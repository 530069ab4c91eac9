"""What a run must fit in. It can be known even of a model that qdiff cannot run."""

from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.forward import ForwardPass
from qdiff.files.model_file import ModelFile
from qdiff.numerics.setup import Setup


def why_not_runnable(file: ModelFile) -> str | None:
    try:
        ForwardPass(file, read_architecture(file), Setup.parse("f32"), 1, 1).build()
    except QdiffError as error:
        return str(error)
    return None


def vocabulary_and_context(file: ModelFile) -> tuple[int, int]:
    try:
        architecture = read_architecture(file)
    except QdiffError:
        embeddings = file.tensors.get("token_embd.weight")
        context = file.integer(f"{file.text('general.architecture', '')}.context_length", 0)
        if embeddings is None or context < 1:
            raise
        return embeddings.rows, context
    return architecture.vocabulary, architecture.context
