"""The finished tasks of a job, kept in the user's cache until the job ends."""

import hashlib
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.quality.job import Job, Tasks
from qdiff.storage import cache_folder

VERSION = 1
HEAD = struct.Struct("<III")  # A task's number, its bytes, and their CRC, which starts from it.


class Journal:
    """An append-only file, named by the hash of all that decides the results."""

    def __init__(self, job: Job, tasks: Tasks) -> None:
        key = hashlib.sha256(repr((job.fingerprint, job.max_tokens, job.stop_ids)).encode())
        for task in tasks:
            key.update(struct.pack("<?I", task.is_prompt, len(task.ids)) + task.ids.tobytes())
        self.path = cache_folder() / "quality" / f"{key.hexdigest()[:32]}.v{VERSION}"

    def recover(self) -> Iterator[tuple[int, Floats]]:
        """Each task that was written whole. What a crash left after them is cut off."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                end, whole = file.tell(), file.seek(0)
                while whole + HEAD.size <= end:
                    number, size, checksum = HEAD.unpack(file.read(HEAD.size))
                    body = file.read(min(size, end))
                    if not body or zlib.crc32(body, number) != checksum:
                        break
                    whole = file.tell()
                    yield number, np.frombuffer(body, np.float32)
                file.truncate(whole)
        except OSError as error:
            raise self._unwritable(error) from error

    def add(self, number: int, result: Floats) -> None:
        body = result.tobytes()
        try:
            with self.path.open("ab") as file:
                file.write(HEAD.pack(number, len(body), zlib.crc32(body, number)) + body)
        except OSError as error:
            raise self._unwritable(error) from error

    def discard(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> QdiffError:
        return QdiffError(
            f"cannot keep this job's progress in {self.path.parent}: {error.strerror}. "
            "Set QDIFF_CACHE to a folder that you can write."
        )
