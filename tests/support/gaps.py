"""The test cases of operations for which a back end has no kernel yet.

The conformance suite holds a back end to refusing these by name, and to running all others.
"""

# By back end: "Kind" for all of an operation's cases, or "Kind-2" for its third.
GAPS = {
    "cpu": set(),
    "cuda": set(),
    "webgpu": set(),
}
