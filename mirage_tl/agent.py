"""A planner and a policy as one object, which acts and plans on NumPy arrays."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data
from torchrl.envs import Compose, Transform, TransformedEnv

from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.policy import Policy
from mirage_tl.transforms.base import Observer, Values

Observation = Mapping[str, ArrayLike] | ArrayLike

_ROUTE_FIELDS = ("x", "observation", "pos")
_OUTSIDE = 4.0  # times a wide gap between nodes: a point this far from all is outside the data
_CHECK_EVERY = 32  # calls


class Route(NamedTuple):
    """A shortest path on the graph, from the state's node to the goal's."""

    nodes: np.ndarray
    """[n] indices. With no path, it is the state's node alone."""
    latents: np.ndarray
    """[n, latent]"""
    states: np.ndarray | None
    """[n, *observation]: a state that stands for each node. Landmarks have none."""
    positions: np.ndarray | None
    """[n, goal], if states have a position."""
    cost: float
    """The sum of its edges' weights, which is infinite if there is no path."""
    imagined: np.ndarray
    """[n - 1]: whether each hop is an imagined edge."""


class _Outside(GoalEnv):
    """Stands for the caller's environment, since TorchRL's transforms read their parent's specs."""

    _reset = None


class _Coverage:
    """Warns once, if a position or a goal lies far from every one of a graph's [nodes, goal]."""

    def __init__(self, nodes: Tensor) -> None:
        self._tree = KDTree(np.unique(nodes.numpy(force=True), axis=0))
        gaps = self._tree.query(self._tree.data, k=2)[0][:, 1]
        self._reach = _OUTSIDE * np.quantile(gaps, 0.9, method="higher")
        self._goals, self._calls, self._warned = np.empty(0), 0, False

    def check(self, arrays: dict[str, np.ndarray]) -> None:
        """Looks at each new goal, and at the states now and then, which keeps `act` quick."""
        goals, last = arrays["desired_goal"], self._goals
        self._goals, self._calls = goals, self._calls + 1
        if goals.shape != last.shape or self._calls % _CHECK_EVERY == 0:
            self._warn("state", arrays["achieved_goal"])
            self._warn("goal", goals)
        elif goals.tobytes() != last.tobytes():
            self._warn("goal", goals[(goals != last).any(-1)])

    def _warn(self, name: str, points: np.ndarray) -> None:
        points = points.reshape(-1, self._tree.m)
        if not self._warned and (gaps := self._tree.query(points)[0]).max(initial=0) > self._reach:
            self._warned = True
            warnings.warn(
                f"the {name} at {points[gaps.argmax()].round(2)} is outside the data that this "
                f"agent learned from: the nearest node of its graph is {gaps.max():.3g} away",
                stacklevel=6,  # past `act` and its decorator
            )


class _WholeGoals:
    """Completes goals that give only the last `width` columns of an observation.

    The rest is that of the nearest node, moved as the columns usually move with the goal.
    """

    def __init__(self, graph: Data, width: int) -> None:
        self._states = graph.observation.double().numpy(force=True)
        self._tree, centred = KDTree(self._states[:, -width:]), self._states - self._states.mean(0)
        self._slopes = np.linalg.lstsq(centred[:, -width:], centred)[0]

    def __call__(self, goal: np.ndarray) -> np.ndarray:
        node = self._tree.query(np.nan_to_num(goal))[1]
        return self._states[node] + (goal - self._tree.data[node]) @ self._slopes


class Agent:
    """Acts in any environment that gives what its policy was trained on.

    Attributes:
        actor: The deterministic policy, as a `TensorDictModule`.
        transforms: What `act` runs before the actor. Any TorchRL transform may be added.
    """

    def __init__(self, policy: Policy, planner: Transform | None, robot: Robot) -> None:
        self.policy, self.planner, self.robot = policy, planner, robot
        self.specs, self.device, self.actor = policy.specs, policy.device, policy.actor()
        self.transforms = self.make_transforms()
        self._traced: Callable[[Values], Tensor] | None = None
        self._chain: list[Transform] = []  # as the last call found them
        self._batch: tuple[int, ...] | None = None
        self._parent: TransformedEnv | None = None
        self._whole_goals: _WholeGoals | None = None
        nodes = getattr(getattr(planner, "graph", None), "pos", None)
        self._coverage = _Coverage(nodes) if nodes is not None and self.specs.has_position else None
        self.reset()

    def make_transforms(self) -> Compose:
        """A new planner and frame, for one TorchRL environment."""
        return self.policy.all_transforms(self.planner, self.robot)

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Forgets the plans of all environments, or of those in a [batch] mask of booleans."""
        if mask is None or self._batch is None:
            self._before: Values = {}  # what the last call saw, and did
            self._restarted: Tensor | None = None
            return
        flags = torch.as_tensor(np.asarray(mask), device=self.device)
        if flags.dtype != torch.bool or flags.shape != self._batch:
            raise InputError(f"mask must be booleans of the batch's shape, {self._batch}")
        flags = flags[..., None]
        self._restarted = flags.clone() if self._restarted is None else self._restarted | flags

    @torch.inference_mode()
    def act(self, observation: Observation, goal: ArrayLike | None = None) -> np.ndarray:
        """The action, or a batch of them, in the range of the robot's own environment or model.

        A changed goal is noticed, and planned for. The first state or goal that lies outside the
        training data gives a warning.

        Args:
            observation: Gymnasium's goal dictionary, or a flat state or an image.
            goal: For the latter: a position, or a whole state. It replaces any `desired_goal`.
        """
        seen, batch = self._read(observation, goal)
        chain = list(self.transforms.transforms)
        if batch != self._batch or chain != self._chain:
            self._batch, self._chain, self._parent, self._traced = batch, chain, None, None
            self.reset()
        is_pure = all(getattr(each, "is_pure", False) for each in chain)
        if batch or self.device.type != "cpu" or not is_pure:
            action = self._act(seen, Observer.forward if is_pure else self._advance)
            return self.specs.to_native(action.numpy(force=True))
        # For one robot, Python's share of each small operation is most of the time.
        if self._traced is None:
            with warnings.catch_warnings(action="ignore"):  # that shapes become constants
                self._traced = torch.jit.trace(
                    lambda now: self._act(now, Observer.forward), (seen,), check_trace=False
                )
        with torch.jit.optimized_execution(False):  # fusing would stall the next calls
            return self.specs.to_native(self._traced(seen).numpy())

    @torch.inference_mode()
    def plan(self, observation: Observation, goal: ArrayLike | None = None) -> Route | list[Route]:
        """The route for the arguments of `act`, or a list of them for a batch."""
        if self.planner is None:
            raise InputError("this agent has no planner")
        seen, batch = self._read(observation, goal)
        graph, ends = self.planner.route_graph(seen)
        graph, ends = graph.clone().cpu(), ends.view(-1, 2).cpu()
        targets, rows = ends[:, 1].unique(return_inverse=True)
        costs, hops = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes, targets)
        imagined = set(map(tuple, graph.edge_index.T[graph.imagined].tolist()))
        routes = []
        for start, row in zip(ends[:, 0].tolist(), rows.tolist(), strict=True):
            nodes = [start]
            while (onward := int(hops[row, nodes[-1]])) != nodes[-1]:
                nodes.append(onward)
            values: Any = [graph[k][nodes].numpy() if k in graph else None for k in _ROUTE_FIELDS]
            flags = np.array([hop in imagined for hop in pairwise(nodes)], dtype=bool)
            routes.append(Route._make([np.array(nodes), *values, float(costs[row, start]), flags]))
        return routes if batch else routes[0]

    def _act(self, seen: Values, advance: Callable[[Any, Any], Any]) -> Tensor:
        """The transforms and the actor on a plain dictionary, which is quicker than TorchRL's."""
        seen = dict(seen)
        for transform in self._chain:
            seen = advance(transform, seen)
        action = self.actor.module(*(seen[key] for key in self.actor.in_keys))
        self._before, self._restarted = seen | {"action": action}, None
        for transform in reversed(self._chain):
            if isinstance(transform, Observer):
                action = transform.command(action, seen)
            else:
                action = transform.inv(TensorDict(seen | {"action": action}, self._batch))["action"]
        return action.clamp(-1, 1)

    def _advance(self, transform: Transform, seen: Any) -> Any:
        """As an environment would: a step for all, and then a reset for those that restarted."""
        before, request, mask = self._before, {}, self._restarted
        if not isinstance(transform, Observer):
            self._give_parent()
            flags = torch.zeros(*self._batch or (), 1, dtype=torch.bool, device=self.device)
            outcome = dict.fromkeys(("done", "terminated", "truncated"), flags) | {
                "reward": flags.float()
            }
            seen, before, request = (
                TensorDict(v, self._batch) for v in (outcome | seen, before, {})
            )
        if not self._before:
            return dict(transform._reset(request, seen))
        stepped = dict(transform._step(before, seen.copy()))
        if mask is None or not mask.any():
            return stepped
        request.update({**stepped, "_reset": mask})
        fresh = transform._reset(request, seen)
        rows = mask[..., 0]
        return stepped | {
            key: torch.where(
                rows.view(*rows.shape, *[1] * (new.ndim - rows.ndim)), new, stepped[key]
            )
            for key, new in fresh.items()
            if key in stepped
        }

    def _give_parent(self) -> None:
        if self._parent is None:
            self.transforms.reset_parent()
            outside = _Outside(self.specs, self._batch or (), self.device)
            self._parent = TransformedEnv(outside, self.transforms)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_traced": None}  # a trace cannot be pickled

    @cached_property
    def _shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """For each key of an observation, the shapes that one environment's value may have."""
        specs, robot = self.specs, self.robot
        shapes = {"observation": [specs.observation], "desired_goal": [specs.goal]}
        if specs.has_position:
            shapes["achieved_goal"] = [specs.goal]
        if robot.contact_size:
            shapes["observation"].append((robot.observation_size + robot.contact_size,))
        return shapes

    def _read(self, observation: Any, goal: Any) -> tuple[Values, tuple[int, ...]]:
        """The environment's keys as tensors, and the shape of their batch."""
        specs, robot, shapes = self.specs, self.robot, self._shapes
        if goal is not None:
            observation = self._with_goal(observation, np.asarray(goal))
        if isinstance(observation, Mapping) and self._lacks_a_whole_goal(observation):
            observation = self._flattened(observation)
        if not isinstance(observation, Mapping) or not all(map(observation.__contains__, shapes)):
            raise InputError(
                "act takes an observation and a goal, or a dictionary with the keys "
                + ", ".join(shapes)
            )
        arrays = {key: np.asarray(observation[key]) for key in shapes}
        batch = arrays["observation"].shape[: -len(specs.observation)]
        for key, array in arrays.items():
            if array.shape[: len(batch)] != batch or array.shape[len(batch) :] not in shapes[key]:
                expected = " or ".join(str((*batch, *shape)) for shape in shapes[key])
                raise InputError(f"{key} has the shape {array.shape}, not {expected}")
            is_image = specs.dtype == "uint8" and (key == "observation" or not specs.has_position)
            if is_image and array.dtype != np.uint8:
                raise InputError(f"{key} is {array.dtype}, but this agent takes uint8 images")
            arrays[key] = array = np.array(array, dtype=np.uint8 if is_image else np.float32)
            if not np.isfinite(array).all():
                raise InputError(f"{key} holds NaN or infinity")
        if self._coverage:
            self._coverage.check(arrays)
        size, whole = specs.observation[-1], arrays["observation"]
        arrays["observation"] = whole[..., :size]
        if "contact_forces" in self.actor.in_keys:
            if whole.shape[-1] == size:
                raise InputError(
                    f"this agent sees contact forces, so observation must be "
                    f"{size + robot.contact_size} wide, not {size}"
                )
            arrays["contact_forces"] = whole[..., size:]
        return {k: torch.from_numpy(array).to(self.device) for k, array in arrays.items()}, batch

    def _with_goal(self, observation: Any, goal: np.ndarray) -> dict[str, Any]:
        if isinstance(observation, Mapping):
            values = dict(observation)
        elif self.specs.has_position:
            values = self.robot.split_state(np.asarray(observation))
            is_whole = goal.shape[-1:] == np.shape(observation)[-1:]
            goal = self.robot.split_state(goal)["achieved_goal"] if is_whole else goal
        else:
            values = {"observation": observation}
        return values | {"desired_goal": goal}

    def _lacks_a_whole_goal(self, values: Mapping[str, Any]) -> bool:
        """Whether it learned from a goal dictionary's values side by side, and now gets one."""
        keys = ("observation", "achieved_goal", "desired_goal")
        if self.specs.has_position or not all(map(values.__contains__, keys)):
            return False
        state, achieved, desired = (np.shape(values[key])[-1:] or (0,) for key in keys)
        return achieved == desired and (state[0] + achieved[0],) == self.specs.observation

    def _flattened(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if self.planner is None:
            raise InputError("with no planner, this agent needs a whole observation as its goal")
        goal = np.asarray(values["desired_goal"])
        self._whole_goals = self._whole_goals or _WholeGoals(self.planner.graph, goal.shape[-1])
        state = np.concatenate([values["observation"], values["achieved_goal"]], axis=-1)
        return {"observation": state, "desired_goal": self._whole_goals(goal)}
