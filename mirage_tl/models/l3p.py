"""L3P (Zhang, Yang and Stadie, 2021): an actor-critic whose step counts make a graph."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from lightning import Callback
from pydantic import Field
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchrl.envs import Compose, Transform, TransformedEnv

from mirage_tl.data.hindsight import HindsightReplay, mostly_moving
from mirage_tl.data.modules import Rollouts
from mirage_tl.data.trajectories import STATE, from_rollout
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import SERIAL_ENVS, Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.graph.landmarks import sparsify
from mirage_tl.models.base import trainable
from mirage_tl.models.policy import OnlinePolicy, Schedule, with_transforms
from mirage_tl.models.reachability import Reachability, action_value
from mirage_tl.parts.base import call
from mirage_tl.parts.values import (
    AUTO,
    MAX_STATES,
    Auto,
    Count,
    Fraction,
    NumEnvs,
    Positive,
    Weight,
    Whole,
    Widths,
)
from mirage_tl.transforms import LandmarkPlanner, Unplanned
from mirage_tl.transforms.landmarks import Search

MAX_LANDMARKS = 256  # with the extras: soft Floyd holds the cube of this
_CANDIDATES = 2000  # stored positions, from which sparse ones are picked
_BLOCK = 2**14  # steps whose features are computed at once
_REDRAW_EVERY = 32  # of the mixture's steps. Picking its sparse batch costs several of them.


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Adam's averages for idle ReLU units decay into denormal numbers, which slow a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class L3P(OnlinePolicy):
    """A batch is one episode from each environment, and a training step is the updates it earns.

    Given an `explorer`, as in a run whose `method` is MIRAGE, that stands in for the actor and is
    not trained: the distances and landmarks are then those of a PPO policy.
    """

    stage = "l3p"
    training_only = ("target.",)
    validation_share = 0.1

    steps = 250_000
    learning_rate: Positive = 1e-3
    """Adam's learning rate for the actor, D and V, at the start."""
    latent_learning_rate: Positive = 1e-3
    """Adam's learning rate for the auto-encoder and the mixture, at the start."""
    final_learning_rate_ratio = 0.1
    num_envs: Auto[NumEnvs] = AUTO
    """Environments on each device, which each play an episode between phases of updates. `auto` is
    64, or 16 if they take turns."""
    episode_steps: Count = 200
    """The time limit in training. `env.episode_steps` is that of scoring."""
    steps_per_update: Positive = 32.0
    """A device's environment steps for each update of the actor and D."""
    graph_every: Count = 3
    """Those updates for each one of V, the auto-encoder and the mixture."""
    buffer: Annotated[Count, Field(le=MAX_STATES)] = 1_000_000
    """The states that each device keeps."""
    keep_still: Annotated[Fraction, Field(gt=0)] = 1.0
    """The share that is kept of episodes whose achieved goal never moved, as when an arm misses."""
    frame: Literal["body", "world"] = "body"
    """The actor and D see the state and the goal from the body too, or only as they are given."""
    waves: Whole = 24
    """Fourier features of each position and goal. They let distances jump across a thin wall."""
    wavelength: Auto[Positive] = AUTO
    """Their typical wavelength. `auto` is 16 m."""

    gamma: Annotated[Fraction, Field(gt=0, lt=1)] = 0.98
    """The discount."""
    reach: Auto[Positive] = AUTO
    """ρ: a step costs nothing if it ends within this distance of its goal. `auto` is 0.8 m."""
    must_stay: Auto[bool] = AUTO
    """D counts the steps away from the goal after it is reached too. `auto` is true, except
    for an explorer, which never stops."""
    value_bound: Positive = 80.0
    """C: no target of Q is below minus this."""
    action_penalty: Weight = 0.5
    """α: the weight of the actor's mean squared action."""
    target_rate: Annotated[Fraction, Field(gt=0)] = 0.03
    """The share of the way to the online weights that the target copies move at each update."""
    max_grad_norm: Positive | None = None
    """Each network's gradient is scaled down to this norm."""
    relabel: Fraction = 0.85
    """The share of goals that are replaced by a position from later in the episode."""
    horizon: Count = 80
    """That position is at most this many steps later."""

    random_steps: Auto[Whole] = AUTO
    """The first steps, whose actions are uniform. `auto` is 10,000, or 0 for an explorer."""
    noise: Auto[Weight] = AUTO
    """The deviation of the noise on exploratory actions. `auto` is 0.2, or 0.1 for an explorer."""
    random_share: Auto[Fraction] = AUTO
    """The share of exploratory actions that are uniform. `auto` is 0.2, or 0 for an explorer."""
    warm_up: Fraction = 0.3
    """The share of the steps before the landmarks are placed and the planner starts."""
    planned_share: Fraction = 0.5
    """The share of the later steps that follow the planner with no noise."""

    latent_size: Count = 16
    """Dimensions of the auto-encoder's codes."""
    latent_hidden: Widths = (64, 64)
    """Widths of its encoder's hidden layers, and of its decoder's."""
    landmarks: Annotated[Count, Field(ge=2)] = 50
    """N: the mixture's components."""
    extras: Whole = 30
    """X: sparse stored positions that serve as landmarks too, in training only."""
    mixture_batch: Count = 256
    """M: the sparse stored positions that the mixture is fitted to."""

    def defaults(self, specs: Specs, method: str = "l3p") -> dict[str, Any]:
        sizes = {"wavelength": 16.0 * specs.scale, "reach": 0.8 * specs.scale}
        sizes["num_envs"] = SERIAL_ENVS if specs.serial else 64
        if method == "l3p":
            exploration = {"random_steps": 10_000, "random_share": 0.2, "noise": 0.2}
            return sizes | exploration | {"must_stay": True}
        # The explorer walks already, and uniform actions would trip it.
        return sizes | {"random_steps": 0, "random_share": 0.0, "noise": 0.1, "must_stay": False}

    def check(self, specs: Specs, method: str, planner_source: str) -> None:
        if method != "l3p" and planner_source != "landmarks":
            raise InputError(
                "this run does not use L3P: set method=l3p, or planner.source=landmarks"
            )
        if planner_source not in ("landmarks", "none"):
            raise InputError("L3P's actor needs planner.source=landmarks or none")
        if specs.states or not specs.has_position:
            raise InputError(
                "L3P learns online, from states with a position, so it takes no `data`"
            )
        if method != "l3p" and self.frame != "body":
            raise InputError("landmarks guide a PPO policy with l3p.frame=body")
        if self.landmarks + self.extras > MAX_LANDMARKS:
            raise InputError(f"l3p.landmarks + l3p.extras must be at most {MAX_LANDMARKS}")
        if self.buffer < (rows := 2 * self.num_envs * self.episode_steps):
            raise InputError(f"l3p.buffer must hold 2 x num_envs x episode_steps = {rows} states")

    def build(self, robot: Robot, explorer: Any = None) -> None:
        walker = explorer and deepcopy(explorer.mean).requires_grad_(False).train()
        parts = {"robot": robot, "walker": walker, "symmetric": not explorer or explorer.symmetry}
        self.robot, self.model = robot, call(Reachability, vars(self) | parts)
        self.target = deepcopy(self.model.control).requires_grad_(False)
        self.register_buffer("placed", torch.tensor(False))  # whether the landmarks are
        self._replay: HindsightReplay | None = None
        self._restored: dict[str, Tensor] = {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["replay"] = self.replay.contents() if len(self.replay) else {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._restored = checkpoint.pop("replay", {})

    # Acting

    def actor(self) -> TensorDictModule:
        return TensorDictModule(self.model, [*STATE, "subgoal"], ["action"])

    def transforms(self) -> list[Transform]:
        return []

    @torch.no_grad()
    def planner(self, search: Search, extras: int = 0) -> LandmarkPlanner:
        """Over the landmarks as they stand, and `extras` sparse positions from the buffer."""
        landmarks = self.model.decode(self.model.mixture.means)
        if extras:
            landmarks = torch.cat([landmarks, self._sparse_positions(extras)])
        return LandmarkPlanner(self.model, landmarks, search)

    def subgoals(self, extras: int = 0) -> Transform:
        """The planner once there are landmarks, and until then the goal itself."""
        if self._search and self.placed:
            return self.planner(self._search, extras)
        return Unplanned(self.robot.goal_size)

    @torch.no_grad()
    def _sparse_positions(self, count: int) -> Tensor:
        positions = self.replay.positions(_CANDIDATES)
        return positions[sparsify(self.model.encode(positions), count)]

    # Experience

    @property
    def replay(self) -> HindsightReplay:
        if self._replay is None:
            self._replay = HindsightReplay(self.buffer, self.relabel, self.horizon, self.device)
        if self._restored:
            self._replay.extend(TensorDict(self._restored).auto_batch_size_(1)[-self.buffer :])
            self._restored = {}
        return self._replay

    def datamodule(
        self,
        task: Task,
        planner_search: Search | None = Search(),  # noqa: B008
        evaluation_apart: float | None = None,
    ) -> Rollouts:
        """With no `planner_search`, it is hindsight replay alone."""
        self.initialise(task=task)
        self._search, short = planner_search, copy(task)
        short.episode_steps = self.episode_steps

        def make_env() -> TransformedEnv:
            env = short.env(self.num_envs, self.device, apart=0.0)
            return with_transforms(env, Compose(self.subgoals()))

        def evaluate() -> TensorDict:
            return self.validation_episodes(task, self.subgoals(), apart=evaluation_apart)

        state = (*STATE, "desired_goal")
        keys = [*state, "action", *(("next", key) for key in (*state, "done", "diverged"))]
        sizes = self.num_envs, self.episode_steps, self.steps
        return Rollouts(make_env, self._explore, evaluate, keys, *sizes, restart=True)

    def _explore(self, state: TensorDict) -> TensorDict:
        """A step follows the planner with no noise, or else heads for the goal with noise."""
        goal = state["desired_goal"]
        planning = bool(self._search and self.placed)
        planned = torch.rand_like(goal[:, :1]) < self.planned_share * planning
        action = self.model(
            *(state[k] for k in STATE), torch.where(planned, state["subgoal"], goal)
        )
        share = 1.0 if self.env_steps < self.random_steps else self.random_share
        noisy = torch.where(
            torch.rand_like(goal[:, :1]) < share,
            torch.empty_like(action).uniform_(-1, 1),
            (action + self.noise * torch.randn_like(action)).clamp(-1, 1),
        )
        return state.set("action", torch.where(planned, action, noisy))

    # Learning

    @cached_property
    def _parts(self) -> dict[str, list[nn.Parameter]]:
        """The weights that each loss trains."""
        model = self.model
        parts = {
            "critic": model.control.critic,
            "actor": model.control.actor,
            "between": model.between,
            "latent": nn.ModuleList([model.encoder, model.decoder]),
            "mixture": model.mixture,
        }
        return {name: trainable(part) for name, part in parts.items() if trainable(part)}

    @cached_property
    def _optimiser_of(self) -> dict[nn.Parameter, Any]:
        """Ours are one for each part, but a user's may hold several."""
        groups = ((each, group) for each in self.optimisers for group in each.param_groups)
        return {weight: optimiser for optimiser, group in groups for weight in group["params"]}

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), Schedule(self._replan)]

    def _replan(self, env: TransformedEnv) -> None:
        env.transform[0] = self.subgoals(self.extras)

    def configure_optimizers(self) -> Any:
        rates = dict.fromkeys(("latent", "mixture"), self.latent_learning_rate)
        return [
            self.decaying(
                torch.optim.Adam(weights, rates.get(name, self.learning_rate), fused=True)
            )
            for name, weights in self._parts.items()
        ]

    def training_step(self, batch: TensorDict) -> None:
        model, size, batch = self.model, batch.numel(), from_rollout(batch)
        if len(batch) < size / 2:
            raise SimulationError("most of L3P's environments diverged in one rollout")
        self.replay.add_episodes(mostly_moving(batch, self.reach / 5, self.keep_still))
        seen = self.replay.steps(len(batch))
        model.states.update(model.state(*(seen[key] for key in (*STATE, "desired_goal")))[0])
        model.places.update(torch.cat([batch["achieved_goal"], batch["desired_goal"]]))

        self._latest: dict[str, Tensor] = {}
        with _denormals_flushed():
            self._update(math.ceil(size / self.steps_per_update))
        if not self.placed and (self.progress >= self.warm_up or self.trainer.is_last_batch):
            self._place_landmarks()
        self._latest["env_steps"] = torch.tensor(float(self.env_steps + self.rollout_size))
        self.log_dict({f"train/{k}": v for k, v in self._latest.items()}, sync_dist=True)

    def _update(self, times: int) -> None:
        model = self.model
        for number, steps in enumerate(self._minibatches(times)):
            distance = self._learn_control(steps)
            turn, between_turns = divmod(number, self.graph_every)
            if between_turns or not self._search:
                continue
            self._learn_distances(steps, distance)
            if self.placed:
                if turn % _REDRAW_EVERY == 0:
                    sparse = self._sparse_positions(self.mixture_batch)
                self._descend("mixture", -model.mixture(model.encode(sparse).detach()).mean())

    def _minibatches(self, count: int) -> Iterator[dict[str, Tensor]]:
        size = self.batch_size
        for block in torch.arange(count).split(max(1, _BLOCK // size)):
            steps = self.prepared(self.replay.steps(len(block) * size))
            parts = (values.tensor_split(len(block)) for values in steps.values())
            yield from (dict(zip(steps, each, strict=True)) for each in zip(*parts, strict=True))

    @torch.no_grad()
    def prepared(self, steps: TensorDict) -> dict[str, Tensor]:
        """All that the losses need of relabelled steps which no weight affects."""
        model, goal, values = self.model, steps["desired_goal"], {}
        for prefix, now in (("next_", steps["next"]), ("", steps)):
            position = values[f"{prefix}position"] = now["achieved_goal"]
            state, symmetry = model.state(now["observation"], position, goal)
            values[f"{prefix}state"] = state
            values[f"{prefix}features"] = model.features(state, position, goal)
        # Hindsight would otherwise reward a fall: a robot on its back stays at any later position.
        upright = ~self.robot.has_fallen(steps["next", "observation"])[:, 0]
        near = (values["next_position"] - goal).norm(dim=-1) <= self.reach
        return values | {
            "goal": goal,
            "action": self.robot.action_in_body_frame(steps["action"], symmetry),
            "reached": near & upright,
            "upright": upright,
        }

    @torch.no_grad()
    def critic_target(self, steps: dict[str, Tensor]) -> Tensor:
        """clip(r + γ Q̄(s′, π̄(s′, g), g), −C, 0), where r is 0 at the goal and −1 elsewhere."""
        features, missed = steps["next_features"], ~steps["reached"]
        ahead = self.target.steps(features, self.target.action(features, steps["next_state"]))
        later = self.gamma * action_value(ahead, self.gamma)
        later = later if self.must_stay else later * missed
        return (later - missed.float()).clamp(-self.value_bound, 0)

    def _learn_control(self, steps: dict[str, Tensor]) -> Tensor:
        """Steps D and π. Returns D(s, a, g)."""
        control, features = self.model.control, steps["features"]
        distance = control.steps(features, steps["action"])
        value = action_value(distance, self.gamma)
        self._descend("critic", F.mse_loss(value, self.critic_target(steps)))
        if not control.walks:
            action = control.action(features, steps["state"])
            value = action_value(control.steps(features, action), self.gamma)
            self._descend("actor", self.action_penalty * action.square().mean() - value.mean())
        follow = get_ema_multi_avg_fn(1 - self.target_rate)
        follow(list(self.target.parameters()), list(control.parameters()), None)
        return distance.detach()

    def _learn_distances(self, steps: dict[str, Tensor], distance: Tensor) -> None:
        # Q is flat beyond a few horizons, which leaves D free to grow there.
        distance = distance.clamp(max=3 / (1 - self.gamma))
        between = self.model.steps_between(steps["next_position"], steps["goal"])
        self._descend(
            "between", F.mse_loss(between * steps["upright"], distance * steps["upright"])
        )
        self._descend("latent", self.latent_loss(torch.stack([steps["position"], steps["goal"]])))

    def latent_loss(self, pairs: Tensor) -> Tensor:
        """For [2, n, goal] pairs: MSE(F(E(·)), ·) + (‖E(x) − E(g)‖² − ½[V(x, g) + V(g, x)])²"""
        model = self.model
        with torch.no_grad():
            apart = model.steps_between(pairs, pairs.flip(0)).mean(0)
        codes = model.encode(pairs)
        scale = self.robot.scale  # so that the two terms weigh the same in any maze
        rebuilt = F.mse_loss(model.decode(codes) / scale, pairs / scale)
        return rebuilt + F.mse_loss((codes[0] - codes[1]).square().sum(-1), apart)

    @torch.no_grad()
    def _place_landmarks(self) -> None:
        codes = self.model.encode(self._sparse_positions(self.landmarks))
        self.model.mixture.means.copy_(self.trainer.strategy.broadcast(codes.cpu()))
        self.placed.fill_(True)  # type: ignore[operator]

    def _descend(self, part: str, loss: Tensor) -> None:
        """One Adam step. Each loss reaches only some weights, which DDP's own hooks do not allow,
        so the gradients are averaged here."""
        weights = self._parts[part]
        gradients = torch.autograd.grad(loss, weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        if self.trainer.world_size > 1:
            mean = self.trainer.strategy.reduce(nn.utils.parameters_to_vector(gradients))
            nn.utils.vector_to_parameters(mean, gradients)
        if limit := self.max_grad_norm:
            nn.utils.clip_grad_norm_(weights, limit, foreach=True)
        self._optimiser_of[weights[0]].step()
        for weight in weights:
            weight.grad = None
        self._latest[f"loss_{part}"] = loss.detach()
