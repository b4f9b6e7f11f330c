"""Defines the errors that every layer raises."""

from meshwright.base.printable import printable


class MeshwrightError(Exception):
    """All of this library's errors derive from this one."""

    def __str__(self) -> str:
        # Messages quote names from files, and end up on a terminal.
        return printable(super().__str__(), keeping="\n\t")


class LayoutError(MeshwrightError, ValueError):
    """A mesh, layout, shape or argument is wrong, or does not fit another."""


class UnsupportedError(MeshwrightError, NotImplementedError):
    """A request is valid, but the library cannot serve it with the result that one device would give."""


class CommunicationError(MeshwrightError, RuntimeError):
    """Ranks disagree, wait for each other, or cannot be started or reached."""


def blame(error: BaseException, rank: int) -> BaseException:
    """Name the rank in an error's message, keeping its type so that callers can catch it as on one device."""
    if len(error.args) == 1 and (isinstance(error, MeshwrightError) or str(error) == error.args[0]):
        error.args = (f"rank {rank}: {error.args[0]}",)
    else:
        error.add_note(f"Raised on rank {rank}.")
    return error
