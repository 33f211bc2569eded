"""Checks the versions of the libraries that we plug into."""

import re

OLDEST = {"torch": (2, 8), "transformers": (5, 4)}


def require(library: str, version: str) -> None:
    oldest = OLDEST[library]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(f"expected {library} {oldest[0]}.{oldest[1]} or newer for undivided, got {version}")
