"""What the scheduler is asked to do, and what it gives back."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from qdiff.arrays import Floats
from qdiff.engine.cache import Sequence
from qdiff.numerics.sampling import Sampling


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    # The next token, from its logits and all the tokens before it.
    choose: Callable[[Floats, list[int]], int]
    stop_ids: Container[int] = ()
    sequence: Sequence | None = None  # A session's. It holds a start of the prompt, and stays.
    # If `choose` only draws by this, the back end does so in its place, for all rows at once.
    sampling: Sampling | None = None
    keeps_logits: bool = True  # Without it they may never leave the GPU.
    hashed: bool = False
    speculates: bool = True  # Whether a step may give it more than one token.
    guessing: Sampling = field(default_factory=Sampling)  # How a draft model draws for it.


@dataclass(frozen=True, eq=False)
class Choice:
    token: int
    logits: Floats | None = field(repr=False)
    hash: bytes | None  # The step hash of the logits.
    stops: bool  # Whether the token ends the text.
    is_last: bool


@dataclass(eq=False)
class Request:
    """A job under way. Any thread may read it, `take` from it and `cancel` it."""

    job: Job
    sequence: Sequence
    tokens: list[int]  # The prompt, and all that is chosen.
    group: object  # Shared by the requests that were submitted together.
    ahead: int  # With this many choices unread, it pauses.
    notify: Callable[[], None] | None
    choices: deque[Choice] = field(default_factory=deque)
    done: bool = False  # No more choices will come. Read this before the last `take`.
    cancelled: bool = False
    error: Exception | None = None
    computed: int = 0  # Tokens that went through the model. Those found in the cache did not.
    turn: int = 0  # The last step that it was in.

    def take(self) -> list[Choice]:
        return [self.choices.popleft() for _ in range(len(self.choices))]

    def cancel(self) -> None:
        """Its pages are released at the start of the next step."""
        self.cancelled = True

    @property
    def is_paused(self) -> bool:
        return len(self.choices) >= self.ahead

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) == len(self.sequence.tokens) + 1
