"""From a server's response to a run. Most servers give pieces of text where ids are needed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.replies import Reply, TokenLogprob
from qdiff.runs.run import Run
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt, build_prompt
from qdiff.text.readings import other_readings
from qdiff.text.tokenizer import Tokenizer

LOST = "\ufffd".encode()  # What JSON leaves of a token that is part of a character.


class ResponseReader:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.tokenizer = file, Tokenizer(file)

    def whole_prompt(self, text: str) -> Prompt:
        """The prompt for a text that has been through a template."""
        return build_prompt(self.file, self.tokenizer, text=text, raw=True)

    def run(self, reply: Reply, prompt: str | Prompt | IntendedPrompt | None) -> Run:
        prompt_ids, prompt_text = self._prompt(reply, prompt)
        generated, rows = self._continuation(reply)
        if not generated and not reply.text:
            raise QdiffError("the response has no tokens. Give a prompt that the model answers.")
        width = max(map(len, rows.values()), default=0)
        ids, logprobs = np.full((len(rows), width), -1), np.full((len(rows), width), -np.inf)
        for index, row in enumerate(rows.values()):
            best = sorted(row, key=row.__getitem__, reverse=True)
            ids[index, : len(row)], logprobs[index, : len(row)] = best, [row[i] for i in best]
        return Run(
            np.array([*prompt_ids, *generated[:-1]]),
            top_ids=ids if rows else None,
            top_logprobs=logprobs.astype(np.float32) if rows else None,
            positions=np.array(list(rows)) + len(prompt_ids) - 1 if rows else None,
            prompt_length=len(prompt_ids),
            next_token=generated[-1] if generated else None,
            prompt_text=prompt_text,
            text=reply.text,
        )

    def _prompt(
        self, reply: Reply, prompt: str | Prompt | IntendedPrompt | None
    ) -> tuple[list[int], str | None]:
        """The ids that the server read, and their text if that is known."""
        if reply.prompt_ids:
            return reply.prompt_ids, reply.prompt_text
        if reply.context and (told := self.tokenizer.decode(reply.context)).endswith(reply.text):
            reply.prompt_text = self._unspaced(told.removesuffix(reply.text), reply.context)
        if reply.prompt_text:
            prompt = self.whole_prompt(reply.prompt_text)
        if prompt is None:
            raise QdiffError("the response does not say what the prompt was. Give it with -p.")
        meant = IntendedPrompt.of(prompt, self.file, self.tokenizer)
        if reply.prompt_count in (None, len(meant.prompt.ids)):
            return list(meant.prompt.ids), meant.prompt.text or None
        for remark, ids in other_readings(self.file, self.tokenizer, meant):
            if len(ids) == reply.prompt_count:
                return ids, meant.prompt.text if remark.is_bug else None
        raise QdiffError(
            f"the server read {reply.prompt_count} tokens, and the prompt has "
            f"{len(meant.prompt.ids)}: its template, tokenizer or context differs. "
            "Give the very text that it read, with --raw."
        )

    def _unspaced(self, text: str, ids: list[int]) -> str:
        """Without the spaces that SentencePiece adds at the start and after special tokens."""
        if self.tokenizer.decode(self.tokenizer.encode("a")) == "a":
            return text
        for token in set(ids):
            if not self.tokenizer.token_bytes(token, special=False):
                text = text.replace(self.tokenizer.piece(token) + " ", self.tokenizer.piece(token))
        return text.removeprefix(" ")

    def _continuation(self, reply: Reply) -> tuple[list[int], dict[int, dict[int, float]]]:
        """The chosen ids, and the log-probabilities by id at each step that has some."""
        generated = reply.generated or list(self._chosen(reply))
        rows, at = {}, 0
        for step in reply.steps:
            # llama-server reports no step for a token that leaves a character unfinished.
            while step[0].id is not None and generated[at : at + 1] not in ([], [step[0].id]):
                at += 1
            if at >= len(generated):
                break
            known = ((self._id(each), each.logprob) for each in step)
            row = {i: logprob for i, logprob in known if i is not None and logprob is not None}
            if len(row) > 1:  # One log-probability alone says too little to judge.
                rows[at] = row
            at += 1
        return generated, rows

    def _chosen(self, reply: Reply) -> Iterator[int]:
        """The ids up to the first that cannot be known. All that follows depends on that one."""
        for chosen, *_ in reply.steps:
            token = self._id(chosen)
            if token is None:
                return
            # A step that has a whole character and the id of its end stands for several tokens.
            piece = self.tokenizer.token_bytes(token)
            if not chosen.piece.isascii() and not _is_whole(piece) and chosen.piece != piece:
                return
            yield token

    def _id(self, candidate: TokenLogprob) -> int | None:
        if candidate.id is not None:
            return candidate.id
        return None if LOST in candidate.piece else self._ids.get(candidate.piece)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # SentencePiece spells each byte twice. Models choose the piece, which has the higher id.
        pieces = map(self.tokenizer.token_bytes, range(len(self.tokenizer)))
        return {piece: token for token, piece in enumerate(pieces) if piece}


def _is_whole(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece
