"""A transform that adds observations, on steps and on resets alike."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform


class Observer(Transform):
    """Subclasses say how wide their outputs are, and compute them in `observe`.

    TorchRL hands a partial reset to a transform as a whole batch, and keeps only the reset rows of
    what comes back. State of the other worlds must come through that call unchanged, which
    `remember` sees to.
    """

    def __init__(self, in_keys: list[str], widths: dict[str, int]) -> None:
        super().__init__(in_keys=in_keys, out_keys=list(widths))
        self._widths = widths
        self._memory: dict[str, Tensor] = {}
        self._active: Tensor | None = None  # [..., 1]: the rows that this call is about, if not all

    def observe(self, tensordict: TensorDictBase, starting: bool) -> dict[str, Tensor]:
        """The new keys. `starting` says that these are the first observations of episodes."""
        raise NotImplementedError

    def remember(self, **values: Tensor) -> None:
        """Keeps [..., width] values for each world, to be read from `_memory` at its next step."""
        for name, value in values.items():
            if self._active is not None and name in self._memory:
                value = torch.where(self._active, value, self._memory[name])
            self._memory = self._memory | {name: value.clone()}  # clones of a transform share dicts

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._add(next_tensordict, starting=not self._memory, active=None)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        active = None if mask is None else mask.reshape(*tensordict_reset.batch_size, 1)
        return self._add(tensordict_reset, starting=True, active=active)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Outside an environment, as on a replay buffer, each row stands alone."""
        memory = self._memory
        try:
            return self._add(tensordict, starting=True, active=None)
        finally:
            self._memory = memory

    @torch.no_grad()
    def _add(
        self, tensordict: TensorDictBase, starting: bool, active: Tensor | None
    ) -> TensorDictBase:
        self._active = active
        for key, value in self.observe(tensordict, starting).items():
            tensordict.set(key, value)
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key, width in self._widths.items():
            shape = (*observation_spec.shape, width)
            observation_spec[key] = Unbounded(shape, device=observation_spec.device)
        return observation_spec
