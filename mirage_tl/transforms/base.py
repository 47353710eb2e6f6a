"""A transform that adds observations, on steps and on resets alike."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Self

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec, Unbounded
from torchrl.envs import Transform

from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError

Values = dict[str, Tensor]
type Inputs = TensorDictBase | Values


class Observer(Transform):
    """Subclasses say how wide their outputs are, and compute them in `observe`.

    TorchRL hands a partial reset to a transform as a whole batch. Here `observe` gets only the
    environments that were reset, so the others cost nothing, and keep their outputs and memory.

    Args:
        in_keys: What `observe` reads.
        widths: For each output, its width, or else the spec of one environment's value.
    """

    is_pure = False  # whether the outputs need no memory, no chance and no branch on a value

    def __init__(self, in_keys: list[str], widths: Mapping[str, int | TensorSpec]) -> None:
        super().__init__(in_keys=in_keys, out_keys=list(widths))
        self._widths = widths
        self._last: Values = {}
        self._shapes_allowed: dict[str, list[tuple[int, ...]]] = {}

    def expecting(self, specs: Specs, contact_size: int = 0) -> Self:
        """Itself, which from now on refuses the states of another robot.

        An observation may go on with `contact_size` forces.
        """
        *leading, width = specs.observation
        shapes = dict.fromkeys(("achieved_goal", "desired_goal"), [specs.goal])  # noqa: RUF024
        shapes["observation"] = [specs.observation, (*leading, width + contact_size)]
        self._shapes_allowed = {key: shapes[key] for key in self.in_keys if key in shapes}
        return self

    def _check(self, inputs: Inputs) -> None:
        for key, allowed in self._shapes_allowed.items():
            shape = tuple(inputs[key].shape[-len(allowed[0]) :]) if key in inputs else None
            if shape not in allowed:
                found = (
                    "is missing" if shape is None else f"has the shape {shape}, not {allowed[0]}"
                )
                raise InputError(f"{key} {found}: this {type(self).__name__} is another robot's")

    def observe(self, inputs: Inputs, last: Values) -> Values:
        """The outputs, with anything else that is needed at the next step, as [..., width].

        `last` is what the step before returned. It is empty at the start of an episode.
        """
        raise NotImplementedError

    def command(self, action: Tensor, seen: Inputs) -> Tensor:
        """What the motors get for an action that was chosen from these outputs."""
        return action

    def clone(self) -> Self:
        """A copy that shares nothing with this one, and has no environment."""
        return deepcopy(super().clone())

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        # A replay buffer inverts what it stores, and its actions must stay as the actor chose them.
        if not self._is_in_environment or "action" not in tensordict:
            return tensordict
        # A step may be given an action alone, as by `rand_step`.
        seen = tensordict if all(key in tensordict for key in self._widths) else self._last
        return tensordict.set("action", self.command(tensordict["action"], seen))

    @property
    def _is_in_environment(self) -> bool:
        """`container` would raise for a `Compose` that stands alone, as a replay buffer's does."""
        holder: object = self
        while isinstance(holder, Transform):
            holder = (reference := vars(holder)["_container"]) and reference()
        return holder is not None

    @torch.no_grad()
    def _call(self, next_tensordict: Inputs) -> Inputs:
        self._last = self.observe(next_tensordict, self._last)
        return self._write(next_tensordict, self._last)

    def _step(self, tensordict: Inputs | None, next_tensordict: Inputs) -> Inputs:
        """The environments that TorchRL's `_step` mask leaves out keep their outputs and memory."""
        before, mask = self._last, None if tensordict is None else tensordict.get("_step", None)
        next_tensordict = self._call(next_tensordict)
        if mask is None or not before:
            return next_tensordict
        rows = (~mask).view(next_tensordict.shape).nonzero(as_tuple=True)  # type: ignore[union-attr]
        self._last = {
            key: new.index_put(rows, before[key][rows]) for key, new in self._last.items()
        }
        return self._write(next_tensordict, self._last)

    @torch.no_grad()
    def _reset(self, tensordict: Inputs | None, tensordict_reset: Inputs) -> Inputs:
        self._check(tensordict_reset)
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None or not self._last or (mask.numel() == 1 and mask.all()):
            self._last = self.observe(tensordict_reset, {})
        else:
            rows = mask.squeeze(-1).nonzero(as_tuple=True)
            fresh = self.observe({key: tensordict_reset[key][rows] for key in self.in_keys}, {})
            self._last = {key: self._last[key].index_put(rows, fresh[key]) for key in fresh}
        return self._write(tensordict_reset, self._last)

    @torch.no_grad()
    def forward(self, tensordict: Inputs) -> Inputs:
        """Outside an environment, as on a replay buffer, each row stands alone."""
        self._check(tensordict)
        return self._write(tensordict, self.observe(tensordict, {}))

    def _write(self, tensordict: Inputs, values: Values) -> Inputs:
        for key in self._widths:
            tensordict[key] = values[key]
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key, width in self._widths.items():
            spec = Unbounded((width,)) if isinstance(width, int) else width
            spec = spec.expand(*observation_spec.shape, *spec.shape)
            observation_spec[key] = spec.to(observation_spec.device or spec.device)
        return observation_spec


class ClipAction(Observer):
    """Keeps the motors' commands within [-1, 1]."""

    is_pure = True

    def __init__(self) -> None:
        super().__init__([], {})

    def observe(self, inputs: Inputs, last: Values) -> Values:
        return {}

    def command(self, action: Tensor, seen: Inputs) -> Tensor:
        return action.clamp(-1, 1)
