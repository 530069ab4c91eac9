# Built from native/module.cpp, which is its reference. Only backends/cpu and host.py use it.
from typing import Any

def __getattr__(name: str) -> Any: ...
