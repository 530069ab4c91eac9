"""A family's own keys: each is read within limits, and none is ignored in silence."""

import re
from dataclasses import replace

import numpy as np

from qdiff.errors import QdiffError
from qdiff.families.dialects import standard
from qdiff.families.family import FAMILIES
from qdiff.files.model_file import ModelFile

MAX_WIDTH = 1 << 20
MAX_CONTEXT = 1 << 30

# Keys that cannot change the logits of a text. For text, RoPE in sections is plain RoPE.
HARMLESS = re.compile(
    r"(vision|audio|mm|classifier)\.|(vision|image|video|audio)_|.*(mrope|deepstack|token_id)|"
    r"(vocab_size|pooling_type|embedding_length_out|spatial_merge_size|tensor_data_layout|"
    r"attention\.head_dim|rope\.dimension_sections|rope\.scaling\.finetuned)$"
)
# A key like these is refused unless it was applied. Any other unknown key gets a note.
ARITHMETIC = re.compile(
    r"(attention|rope|ssm|shortconv|kda|ple|hyper_connection)\.|"
    r".*(expert|moe|scal|clamp|capping|activation|residual|norm|loop|layer|block)"
)


class Header:
    def __init__(self, file: ModelFile) -> None:
        file = standard(file)
        self.name = file.text("general.architecture")
        if self.name not in FAMILIES:
            raise QdiffError(
                f"the model family {self.name!r:.60} is not supported. "
                f"Use one of {', '.join(FAMILIES)}."
            )
        self.family, self.notes = FAMILIES[self.name], list[str]()
        prefix = f"{self.name}."
        self._unread = {key.removeprefix(prefix) for key in file.metadata if key.startswith(prefix)}
        defaults = {prefix + key: value for key, value in self.family.keys.items()}
        self.file = replace(file, metadata={**defaults, **file.metadata})

    def key(self, name: str) -> str:
        """The whole name of a key, which from now on counts as applied."""
        self._unread.discard(name)
        return f"{self.name}.{name}"

    def has(self, name: str) -> bool:
        return f"{self.name}.{name}" in self.file.metadata

    def pass_over(self, *starts: str) -> None:
        """These keys describe a part that this model does not have."""
        self._unread = {name for name in self._unread if not name.startswith(starts)}

    def count(
        self, name: str, most: int = MAX_WIDTH, default: int | None = None, least: int = 1
    ) -> int:
        key = self.key(name)
        value = self.file.integer(key) if default is None else self.file.integer(key, default)
        if not least <= value <= most:
            raise self.invalid(name, value, f"{least} to {most}")
        return value

    def size(self, name: str, most: int = MAX_WIDTH) -> int:
        """Of a part that may be absent, and then 0."""
        return self.count(name, most, default=0, least=0)

    def counts(
        self, name: str, layers: int, default: int | tuple[int, ...] | None = None, least: int = 1
    ) -> tuple[int, ...]:
        key, read = self.key(name), self.file.per_layer
        values = read(key, layers) if default is None else read(key, layers, default)
        for value in values:
            if not least <= value <= MAX_WIDTH:
                raise self.invalid(name, value, f"{least} to {MAX_WIDTH}")
        return values

    def real(self, name: str, least: float, most: float, default: float | None = None) -> float:
        key = self.key(name)
        value = self.file.number(key) if default is None else self.file.number(key, default)
        if not least <= value <= most:
            raise self.invalid(name, value, f"{least:g} to {most:g}")
        return value

    def own(self, name: str, least: float, most: float) -> float:
        """A number that only the families which name it have. It is 0 where there is none."""
        if name not in self.family.keys or not self.file.number(self.key(name)):
            return 0.0
        return self.real(name, least, most)

    def flag(self, name: str, default: bool) -> bool:
        return self.file.flag(self.key(name), default)

    def check_unread(self) -> None:
        unknown = []
        for name in sorted(self._unread):
            value = self.file.metadata[key := f"{self.name}.{name}"]
            is_number = np.isscalar(value) and not isinstance(value, str)
            if HARMLESS.match(name) or (is_number and value in (0, int(name.endswith("scale")))):
                continue
            if ARITHMETIC.match(name):
                shown = f" = {value:g}" if is_number else ""
                raise self.unsupported(f"the key {key!r:.80}{shown}")
            unknown.append(f"{key!r:.80}")
        if unknown:
            self.notes.append(f"qdiff does not know, and passed over, {', '.join(unknown[:8])}.")

    def invalid(self, name: str, value: float, wanted: str) -> QdiffError:
        return QdiffError(
            f"{self.file.path} has {value:g} for {self.key(name)!r}, where qdiff needs {wanted}. "
            "Download or convert it again."
        )

    def unsupported(self, what: str) -> QdiffError:
        return QdiffError(
            f"{self.file.path} has {what}, which qdiff does not run in a {self.name}. "
            "Choose another model."
        )
