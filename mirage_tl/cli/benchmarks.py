"""What `mirage-tl collect NAME --out FILE.npz` does."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from mirage_tl.errors import InputError
from mirage_tl.files import replacing
from mirage_tl.runs.config import Config
from mirage_tl.runs.regenerate import Regenerate
from mirage_tl.runs.run import Run


def collect_npz(config: Config, out: Path) -> None:
    """Writes one of OGBench's datasets in its own format."""
    run = Run(out.parent, config)
    if not isinstance(stage := run.part("trajectories"), Regenerate):
        raise InputError("only OGBench's datasets, such as antmaze-giant-stitch, go to an .npz")
    if os.path.lexists(out):
        raise InputError(f"{out} already exists: choose another --out")
    run.ask(stage.check)
    arrays: Any = stage.arrays(config["seed"], out.parent, progress=True)
    with replacing(out) as file:
        np.savez(file, **arrays)
