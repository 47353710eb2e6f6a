"""The `mirage-tl` command."""

from mirage_tl.cli.commands import main

__all__ = ["main"]
