"""What a run's folder holds, and whether the classes that it names may be imported."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from mirage_tl.errors import InputError
from mirage_tl.runs.artifacts import Artifact
from mirage_tl.runs.config import SECTIONS, STAGES, Config, foreign_in, sections

METRICS = "metrics.json"


class Folder:
    """A run's files.

    Args:
        folder: Where they are.
        config: As `load_config` gives it.
        trust: Whether classes from outside the package may be imported, or which may.
    """

    def __init__(self, folder: Path, config: Config, trust: bool | Collection[str]) -> None:
        self.folder, self.config, self.trust = folder, config, trust
        self._artifacts: dict[str, Artifact] = {}

    @property
    def stages(self) -> list[str]:
        """Those that the folder could hold: the built-in ones, and then any of a user's own."""
        return [*STAGES, *(name for name in sections(self.config) if name not in SECTIONS)]

    @property
    def actor(self) -> str:
        """The stage that acts."""
        return "l3p" if self.config["method"] == "l3p" else "policy"

    def file(self, stage: str) -> Path:
        return self.folder / f"{stage}.pt"

    def checkpoint(self, stage: str) -> Path:
        return self.folder / "checkpoints" / f"{stage}.ckpt"

    def logs(self, stage: str) -> Path:
        return self.folder / "logs" / stage

    def has(self, stage: str) -> bool:
        return self.file(stage).is_file()

    def artifact(self, stage: str) -> Artifact:
        """A stage's file, provided that it was built from the ones that lie beside it."""
        if stage not in self._artifacts:
            if not self.has(stage):
                command = f"mirage-tl run {self.folder} --until {stage}"
                raise InputError(f"{self.folder} has no {stage}.pt: `{command}` makes it")
            artifact = self._artifacts[stage] = Artifact.load(self.file(stage), stage)
            for source in filter(self.has, set(artifact.sources) & set(self.stages)):
                if self.artifact(source).fingerprint != artifact.sources[source]:
                    del self._artifacts[stage]
                    raise InputError(
                        f"{self.file(stage)} was built from another {source} than "
                        f"{self.file(source)}: they do not belong together"
                    )
        return self._artifacts[stage]

    def metrics(self) -> dict[str, Any]:
        """The stored score, which is empty until the run has been scored."""
        path = self.folder / METRICS
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError:
            raise InputError(f"{path} is damaged: delete it to score again") from None

    def require_trust(self, names: Iterable[str]) -> None:
        """Refuses if any of these may not be imported, and names all that the run would import."""
        if self.trust is not True and (needed := set(names) - set(self.trust or ())):
            listed = ", ".join(sorted(needed | foreign_in(self.config)))
            raise InputError(
                f"{self.folder} names {listed}, from outside mirage_tl. To import or read them, "
                "if you trust the run, add --trust, or trust=True in Python"
            )
