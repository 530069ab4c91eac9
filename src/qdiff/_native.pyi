# Built from native/module.cpp, which is its reference. Only backends/cpu uses it.
from typing import Any

def __getattr__(name: str) -> Any: ...
