"""From a server's response to a run. Most servers give pieces of text where ids are needed."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.excerpts import nearest
from qdiff.runs.replies import Reply, TokenLogprob
from qdiff.runs.run import LOGPROB_SLACK, Run
from qdiff.runs.server_prompts import prompts_read
from qdiff.runs.texts import written_text
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt, build_prompt, chat_template
from qdiff.text.tokenizer import Tokenizer

LOST = "\ufffd".encode()  # What JSON leaves of a token that is part of a character.


class ResponseReader:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.tokenizer = file, Tokenizer(file)

    def whole_prompt(self, text: str) -> Prompt:
        """The prompt for a text that has been through a template."""
        return build_prompt(self.file, self.tokenizer, text=text, raw=True)

    def run(self, reply: Reply, prompt: str | Prompt | IntendedPrompt | None) -> Run:
        meant = None if prompt is None else IntendedPrompt.of(prompt, self.file, self.tokenizer)
        reads = prompts_read(reply, meant, self.file, self.tokenizer)
        remarks = list(self._trim(reply, len(reads[0].ids)))
        generated, rows = self._continuation(reply)
        if generated and (reply.reasoning or reply.calls):
            text = self.tokenizer.decode(generated, special=False)
        elif generated:
            text = reply.text
        else:
            template = (meant and meant.template) or chat_template(self.file)
            read = self.tokenizer.decode(reads[0].ids)
            text, remark = written_text(reply, read, template, self.tokenizer)
            remarks += filter(None, [remark])
        if not generated and not text:
            raise QdiffError("the response has no tokens. Give a prompt that the model answers.")

        width = max(map(len, rows.values()), default=0)
        ids, logprobs = np.full((len(rows), width), -1), np.full((len(rows), width), -np.inf)
        for index, row in enumerate(rows.values()):
            best = sorted(row, key=row.__getitem__, reverse=True)
            ids[index, : len(row)], logprobs[index, : len(row)] = best, [row[i] for i in best]
        runs = [
            Run(
                np.array([*read.ids, *generated[:-1]]),
                top_ids=ids if rows else None,
                top_logprobs=logprobs.astype(np.float32) if rows else None,
                positions=np.array(list(rows)) + len(read.ids) - 1 if rows else None,
                prompt_length=len(read.ids),
                next_token=generated[-1] if generated else None,
                prompt_text=read.text,
                text=text,
                remarks=(*read.remarks, *remarks),
                truncation=read.truncation,
            )
            for read in reads
        ]
        return nearest(runs, self.file)

    def _trim(self, reply: Reply, prompt_length: int) -> Iterator[str]:
        """Take out the steps that would mislead, and say what is left out or in doubt."""
        steps = reply.steps
        if len(steps) > prompt_length and steps[0][0].logprob is None and steps[1][0].logprob:
            echo = b"".join(step[0].piece for step in steps[:prompt_length])  # `"echo": true`.
            reply.text = reply.text.removeprefix(echo.decode(errors="replace"))
            del steps[:prompt_length]
        if steps and (reply.reasoning or reply.calls) and not reply.generated:
            # Servers send a token's step with its text, so a marker that they drop may have none.
            has_end = reply.cut_off or self._id(steps[-1][0]) in self.tokenizer.stop_ids
            if reply.output_count not in (len(steps), len(steps) + (not has_end)):
                steps.clear()
                yield "The log-probabilities are left out, since some tokens may have none."
        if reply.server == "mistral.rs" and any(_mass(step) > 1 + LOGPROB_SLACK for step in steps):
            reply.steps = [step[:1] for step in steps]
            yield (
                "The log-probabilities are left out: before July 2026, mistral.rs wrote logarithms "
                "to base 10 in their place. Upgrade it."
            )
        if reply.choices > 1:
            yield f"Of the response's {reply.choices} choices, only the first is read."
        if reply.context_full:
            yield "The server's context was full, so it may have dropped tokens. Raise its -c."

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


def _mass(step: list[TokenLogprob]) -> float:
    return sum(math.exp(min(one.logprob, 1)) for one in step[1:] if one.logprob is not None)
