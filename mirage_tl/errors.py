"""The exceptions that the command line reports in one line, without a traceback."""

import difflib
from collections.abc import Iterable


class MirageError(Exception):
    """A fault whose message names its cause."""


class InputError(MirageError, ValueError):
    """A config, file or argument that cannot be used."""


class BusyError(InputError):
    """A run folder that another process holds."""


class SimulationError(MirageError, RuntimeError):
    """The simulator could not compute the physics that was asked of it."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest match, or else all the names."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
