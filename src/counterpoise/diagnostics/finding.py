"""One thing that a check found."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    """What was seen, where, and what to try."""

    severity: str
    check: str
    message: str
