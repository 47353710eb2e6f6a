"""A transform that adds observations, on steps and on resets alike."""

from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

Values = dict[str, Tensor]
Inputs: TypeAlias = TensorDictBase | Values


class Observer(Transform):
    """Subclasses say how wide their outputs are, and compute them in `observe`.

    TorchRL hands a partial reset to a transform as a whole batch. Here `observe` gets only the
    worlds that were reset, so the others cost nothing, and keep their outputs and their memory.
    """

    is_pure = False  # whether the outputs need no memory, no chance and no branch on a value

    def __init__(self, in_keys: list[str], widths: dict[str, int]) -> None:
        super().__init__(in_keys=in_keys, out_keys=list(widths))
        self._widths = widths
        self._last: Values = {}

    def observe(self, inputs: Inputs, last: Values) -> Values:
        """The outputs, with anything else that is needed at the next step, as [..., width].

        `last` is what the step before returned. It is empty at the start of an episode.
        """
        raise NotImplementedError

    def command(self, action: Tensor, seen: Inputs) -> Tensor:
        """What the motors get for an action that was chosen from these outputs."""
        return action

    @torch.no_grad()
    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        self._last = self.observe(next_tensordict, self._last)
        return self._write(next_tensordict, self._last)

    @torch.no_grad()
    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None or not self._last or not tensordict_reset.ndim:
            self._last = self.observe(tensordict_reset, {})
        else:
            rows = mask.reshape(tensordict_reset.batch_size).nonzero(as_tuple=True)
            fresh = self.observe(tensordict_reset.select(*self.in_keys)[rows], {})
            self._last = {key: self._last[key].index_put(rows, fresh[key]) for key in fresh}
        return self._write(tensordict_reset, self._last)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Outside an environment, as on a replay buffer, each row stands alone."""
        return self._write(tensordict, self.observe(tensordict, {}))

    def _write(self, tensordict: TensorDictBase, values: Values) -> TensorDictBase:
        for key in self._widths:
            tensordict.set(key, values[key])
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key, width in self._widths.items():
            shape = (*observation_spec.shape, width)
            observation_spec[key] = Unbounded(shape, device=observation_spec.device)
        return observation_spec
