"""Runs of format 1, from release 0.5.0 and earlier. Nothing else knows how they differ.

They are migrated as they are read. A folder is written to only when it is trained further, and its
artifacts then gain keys but keep their tensors, so that their fingerprints still match.
"""

from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.envs.specs import Specs
from mirage_tl.files import replacing
from mirage_tl.graph.kmeans import nearest
from mirage_tl.parts.base import Part, call
from mirage_tl.parts.classes import import_class, make
from mirage_tl.parts.values import AUTO, flattened
from mirage_tl.runs.artifacts import Artifact, load_tensors

_SECTIONS = {"seed", "data", "env", "explorer", "collect", "encoder", "graph", "forward", "inverse"}
_SECTIONS |= {"imagination", "planner", "policy", "evaluation", "trainer"}
_OFFLINE = "mirage_tl.models.offline.OfflinePolicy"
_RENAMED = {"waves.": "fourier.", "readout.": "decoding.", "representation.own_": "replaces."}
_RENAMED |= {"replaces.encoder.waves.": "replaces.encoder.fourier."}
_RENAMED_IN_TRAINING = {
    "replaces.": "additions.end_to_end.copies.own_",
    "novelty.": "additions.novelty.",
}


def is_format_1(config: dict[str, Any]) -> bool:
    """Such a config, as a run saved it, lists every section but not its stages."""
    return config.keys() >= _SECTIONS and "stages" not in config


def upgraded_config(old: dict[str, Any]) -> dict[str, Any]:
    config = {name: dict(each) if isinstance(each, dict) else each for name, each in old.items()}
    config.setdefault("bridging", {"method": "paper"})  # the only one before 0.3.0
    env, policy, planner = config["env"], config["policy"], config["planner"]
    iql = policy.pop("iql", {})
    if policy.pop("offline", False):
        kept = {name: policy[name] for name in ("hidden", "symmetry", "final_learning_rate_ratio")}
        config["policy"] = {"class_path": _OFFLINE, **kept, **iql}
    if planner.get("source") == planner["bridge"] == "forward":
        planner["bridge"] = "inverse"  # the source overrides it, and was saved in its place
    body = env["robot"] if isinstance(env["robot"], dict) else {}
    robot = {name: value for name, value in body.items() if value and name != "sizes"}
    if "gymnasium" in robot:
        config["env"] = {"robot": robot, "episode_steps": env["episode_steps"]}
    elif "mjcf" in robot:
        env["robot"] = robot
    elif env["maze"] is None:
        env.update(robot=AUTO, wall_thickness=AUTO)
    return config


def with_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 saved what `auto` became. This undoes that, so that it can follow another task."""
    env = config["env"]
    if env.get("maze") is None:
        return config
    inputs = {"specs": make(env, Part, "env").specs, "method": config["method"]}
    for section in config.values():
        if isinstance(section, dict) and "class_path" in section:
            plain = import_class(section["class_path"])()
            values = call(plain.defaults, inputs | {"metric_in_goal_units": True})
            derived = (k for k, v in values.items() if section[k] == v and not isinstance(v, str))
            section.update(dict.fromkeys(derived, AUTO))
    for name in ("wall_thickness", "robot"):
        if make(env | {name: AUTO}, Part, "env").resolved[name] == env[name]:
            env[name] = AUTO
    return config


def stored_settings(artifact: Artifact, run: Any) -> dict[str, Any]:
    """The description of the part that made an artifact."""
    old: Any = OmegaConf.to_container(OmegaConf.merge(run.format_1, artifact.settings))
    config = upgraded_config(old)
    return run.description(artifact.kind) | config.get(artifact.kind, {})


def stored_specs(run: Any) -> Specs:
    task, robot = run.new_part("task"), run.format_1["env"]["robot"]
    if isinstance(robot, dict):
        (observation, goal, action), maze = robot["sizes"], getattr(task, "layout", None)
        facts = {"scale": robot["cell_size"] / 4, "serial": bool(robot["gymnasium"])}
        facts["cells"] = int((~maze.walls).sum()) if maze else 0
        task.specs = Specs(observation=(observation,), goal=(goal,), action=action, **facts)
    if run.data is None or not run.has("trajectories"):
        return task.specs
    data = TensorDict(run.artifact("trajectories").tensors).auto_batch_size_(1)
    facts = {"states": len(data), "has_actions": bool(data["action"].any())}
    facts["recorded_elsewhere"] = run.format_1["graph"].get("even", False)
    return task.adopt(data, str(run.folder))[1].changed(**facts)


def stored_key(artifact: Artifact, run: Any) -> str:
    """That of the run's config under this release, unless what it was made from has changed."""
    config, stage = flattened(run.format_1), artifact.kind
    is_given = stage == "trajectories" and run.data is not None
    settings = {} if is_given else flattened(artifact.settings)
    if any(config.get(name, value) != value for name, value in settings.items()):
        return "edited"
    read = [config.get("env.robot.mjcf"), config.get("data") if is_given else None]
    files = [Path(each).expanduser() for each in read if each]
    if any(f.is_file() and f.stat().st_mtime > run.file(stage).stat().st_mtime for f in files):
        return "edited"
    return run.key(stage)


def _renamed(tensors: dict[str, Tensor], *tables: dict[str, str]) -> dict[str, Tensor]:
    for old, new in (pair for table in tables for pair in table.items()):
        tensors = {new + k[len(old) :] if k.startswith(old) else k: v for k, v in tensors.items()}
    return tensors


def _without(tensors: dict[str, Tensor], *prefixes: str) -> dict[str, Tensor]:
    return {name: each for name, each in tensors.items() if not name.startswith(prefixes)}


def _dropped(run: Any) -> list[str]:
    """L3P stored a copy of its graph, and an offline policy a critic that it never trained."""
    return ["graph.", "value."] if run.config["policy"]["class_path"] == _OFFLINE else ["graph."]


def upgraded_tensors(artifact: Artifact, run: Any) -> dict[str, Tensor]:
    """Under this release's names. A graph gains the fields that its run's settings stood for."""
    if artifact.format != 1:
        return artifact.tensors
    tensors = _renamed(artifact.tensors, _RENAMED)
    if artifact.kind in ("policy", "l3p"):
        tensors = _without(tensors, "novelty.", *_dropped(run))
    for prefix in [k.removesuffix("edge_index") for k in tensors if k.endswith("edge_index")]:
        settings = run.part("graph")
        fields = {
            "directed": torch.tensor(settings.directed),
            "unit_weights": torch.tensor(settings.weights == "unit"),
            "surcharge": settings.exposure_cost * tensors[f"{prefix}exposure"],
        }
        if run.has("trajectories"):
            rows = run.artifact("trajectories").tensors
            row = nearest(tensors[f"{prefix}pos"], rows["achieved_goal"])
            fields["observation"] = rows["observation"][row]
        tensors |= {prefix + name: value for name, value in fields.items()}
    return tensors


def upgraded_artifact(run: Any, stage: str) -> Artifact:
    """The run's artifact, with the fields of format 2."""
    artifact = run.artifact(stage)
    if artifact.key:
        return artifact
    fields = {"key": stored_key(artifact, run), "settings": stored_settings(artifact, run)}
    fields |= {"specs": run.specs.model_dump(), "contents": run.contents(stage)}
    return Artifact(**vars(artifact) | fields)


def upgrade_folder(run: Any) -> None:
    """Readies a folder for further training. A kill at any moment leaves one that opens."""
    upgraded = [upgraded_artifact(run, stage) for stage in filter(run.has, run.stages)]
    for artifact in upgraded:
        artifact.save(run.file(artifact.kind))
    for stage in run.stages:
        path = run.checkpoint(stage)
        if path.is_file() and "key" not in (checkpoint := load_tensors(path)):
            weights = _renamed(checkpoint["state_dict"], _RENAMED, _RENAMED_IN_TRAINING)
            checkpoint["state_dict"] = _without(
                weights, *_dropped(run) if stage == "policy" else ()
            )
            with replacing(path) as file:
                torch.save(checkpoint | {"key": run.key(stage)}, file)
