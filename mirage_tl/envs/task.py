"""A goal-reaching task: its specs, and batches of its environments."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.envs import ActionScaling, EnvBase, TransformedEnv

from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.parts.base import Part, call
from mirage_tl.parts.values import Count

EPISODE_STEPS = 1000
_OVERSHOOT, _OVERSHOOT_SHARE = 1.25, 0.01  # noise is often recorded before it is clipped
_SPANS = 0.05  # actions span a range if they come within this share of both of its ends


class Task(Part):
    """A subclass needs only `make_env`. To use a Gymnasium environment, see `GymnasiumTask`."""

    episode_steps: Count = EPISODE_STEPS
    """The time limit."""

    def make_env(self, *args: Any, **kwargs: Any) -> EnvBase:
        """A batch of `num_envs` TorchRL environments, on a `device` and with a `seed`.

        They give `observation`, `desired_goal` and, if a goal is not a whole observation,
        `achieved_goal`. They take a bounded `action`, and decide for themselves what succeeds:
        `reward` is 1 for each goal that is reached. They may add `at_goal`, and `diverged`.
        """
        raise NotImplementedError

    def env(
        self, num_envs: int, device: torch.device | str, seed: int | None = None, **options: Any
    ) -> EnvBase:
        """`make_env`, with those of the options that it names, and with actions in [-1, 1]."""
        env = call(self.make_env, {"num_envs": num_envs, "device": device, "seed": seed} | options)
        low, high = _action_bounds(env)
        if (low == -1).all() and (high == 1).all():
            return env
        return TransformedEnv(env, ActionScaling(in_keys=[], out_keys=[]), auto_unwrap=False)

    @cached_property
    def specs(self) -> Specs:
        """Measured from an environment. A stored run sets them, and so needs none."""
        env = call(self.make_env, {"num_envs": 1, "device": "cpu", "seed": 0})
        specs = Specs.of({**env.observation_spec, "action": env.action_spec})
        return specs.with_action_range(*_action_bounds(env))

    def make_robot(self) -> Robot:
        """The body, as far as anything is known of it."""
        robot = Robot(cell_size=4 * self.specs.scale)
        robot.specs = self.specs
        return robot

    @property
    def has_env(self) -> bool:
        """Whether it can make environments. If not, given data says what its actions' range is."""
        return True

    def adopt(self, data: TensorDict, source: str) -> tuple[TensorDict, Specs]:
        """Given trajectories as this task's learners take them, and their specs.

        Actions are taken to be in the environment's own range. Where that is [-1, 1] and they all
        span just [0, 1], they were recorded in that. Raises `InputError`, which names the `source`,
        if the data is from another task.
        """
        ours = self.specs
        data.setdefault("action", torch.zeros(()).expand(len(data), ours.action))
        theirs = Specs.of(data)
        if (theirs.state, theirs.action) != (ours.state, ours.action):
            hint = ": if some columns are its position, name them with --position"
            shapes = (
                f"{key} {tuple(rows.shape[1:])}" for key, rows in data.items() if rows.ndim > 1
            )
            raise InputError(
                f"{source} has the shapes {', '.join(shapes)}, but this run's task has observation "
                f"{ours.observation}, goal {ours.goal}, action ({ours.action},)"
                + (hint if ours.has_position and not theirs.has_position else "")
            )
        return data, self._scale_actions(data, ours, source)

    def _scale_actions(self, data: TensorDict, specs: Specs, source: str) -> Specs:
        """Brings recorded actions from the environment's range into [-1, 1], in `data` itself."""
        acted = data["episode"].diff(append=data["episode"][-1:] + 1) == 0
        actions = data["action"][acted]
        if not actions.any():
            return specs
        lowest, highest = actions.aminmax(dim=0)
        spans_0_to_1 = (lowest >= 0) & (lowest < _SPANS) & (highest > 1 - _SPANS) & (highest <= 1)
        bounds: Any = specs.action_range or (0 if spans_0_to_1.all() else -1, 1)
        if not self.has_env:
            bounds = (lowest.numpy(), highest.numpy()) if actions.abs().max() > 1 else bounds
            specs = specs.with_action_range(*bounds)
        low, high = (torch.as_tensor(each).to(actions) for each in bounds)
        scaled = (actions - (high + low) / 2) / ((high - low) / 2).clamp(min=1e-12)
        if (scaled.abs() > _OVERSHOOT).float().mean() > _OVERSHOOT_SHARE:
            raise InputError(
                f"{source} has actions from {lowest.min():.3g} to {highest.max():.3g}, which do "
                f"not fit the range of {low.min():.3g} to {high.max():.3g}: rescale or clip them"
            )
        data["action"] = data["action"].index_put((acted,), scaled.clamp(-1, 1))
        return specs

    def imports(self) -> list[str]:
        """What an environment would import or read, which a stored run needs trust for."""
        return []

    def save_copies(self, folder: Path) -> None:
        """Keeps in a run's folder the files that it reads, so that the run stands alone."""

    def use_copies(self, folder: Path, always: bool) -> None:
        """Reads what `save_copies` left in the folder: `always`, or if the originals are gone."""


def _action_bounds(env: EnvBase) -> tuple[Any, Any]:
    """[action] arrays. Actions with no bounds are taken to lie in [-1, 1]."""
    spec = env.action_spec_unbatched
    bounds = (spec.low, spec.high) if isinstance(spec, Bounded) else torch.tensor([-1, 1])
    return bounds[0].numpy(force=True), bounds[1].numpy(force=True)
