"""What one client may ask of the server. docs/server.md lists these."""

BODY_BYTES = 8 << 20  # A million tokens of text, with room for JSON's escapes.
HELD_BYTES = 16 * BODY_BYTES  # Of all requests under way. Parsed, they take several times that.
LARGE_BODY_BYTES = 256 << 10  # These are read one at a time: one endless word takes seconds.
HEADER_BYTES = 64 << 10
BODY_DEPTH = 64  # Templates and grammars recurse into a request, and Python's stack is short.
SCHEMA_BYTES = 128 << 10  # Of all that goes into one grammar. OpenAI allows 120,000 characters.
SCHEMA_DEPTH = 32  # In JSON's levels, of which an object within an object takes two.

N = 32
CHOICES = 256  # Prompts times `n`.
INPUTS = 2048  # To embed, as in OpenAI's API.
STOPS, STOP_LENGTH = 64, 1024
TOP_LOGPROBS = 100
LOGPROBS = 1 << 22  # In one response: twenty for each token of a context of 131,072 still fit.

PING_SECONDS = 30.0  # The longest silence in a stream, as in llama-server. nginx waits for 60.
QUEUE = 1024  # Choices that run or wait, unless --queue says otherwise.
STALL_SECONDS = 30.0  # For a client to send its request, or to read any more of the response.
