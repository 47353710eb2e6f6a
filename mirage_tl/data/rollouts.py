"""Running a policy in a batched environment."""

from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import NestedKey, TensorDict
from torchrl.envs import EnvBase


def transitions(env: EnvBase, policy: Callable[[TensorDict], TensorDict]) -> Iterator[TensorDict]:
    """One [worlds] transition after another, without end. Finished worlds are reset."""
    with torch.no_grad():
        state = env.reset()
    while True:
        with torch.no_grad():
            transition, state = env.step_and_maybe_reset(policy(state))
        yield transition


def take(stream: Iterator[TensorDict], steps: int, keys: Sequence[NestedKey]) -> TensorDict:
    """Some keys of the stream's next transitions, as a [worlds, steps] rollout."""
    return torch.stack([next(stream).select(*keys) for _ in range(steps)], dim=1)
