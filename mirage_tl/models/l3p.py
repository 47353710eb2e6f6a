"""L3P (Zhang, Yang and Stadie, 2021): an actor-critic whose step counts make a graph."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchrl.envs import Compose, TransformedEnv

from mirage_tl.config import L3PConfig
from mirage_tl.data.hindsight import HindsightReplay, mostly_moving
from mirage_tl.data.rollouts import take, transitions
from mirage_tl.data.trajectories import STATE, from_rollout
from mirage_tl.envs.maze_env import build_env
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.evaluation.episodes import play
from mirage_tl.graph.landmarks import landmark_graph, sparsify
from mirage_tl.models.base import OnlineModule, Sampler
from mirage_tl.models.ppo import Explorer
from mirage_tl.models.reachability import Reachability, action_value
from mirage_tl.runs import LANDMARK_GRAPH, Run
from mirage_tl.transforms import LandmarkPlanner, Planner, Unplanned

_CANDIDATES = 2000  # stored positions, from which sparse ones are picked
_BLOCK = 2**14  # steps whose features are computed at once
_REDRAW_EVERY = 32  # of the mixture's steps. Picking its sparse batch costs several of them.
_VALIDATION_EPISODES = 32


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Adam's averages for idle ReLU units decay into denormal numbers, which slow a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class L3P(OnlineModule):
    """A batch is one episode from each world, and a training step is the updates that it earns.

    In a run whose `method` is MIRAGE, the explorer stands in for the actor and is not trained: the
    distances and landmarks are then those of a PPO policy.
    """

    stage = "l3p"
    config_type = L3PConfig
    config: L3PConfig
    validation_share = 0.1

    def __init__(self, config: L3PConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        self._replay: HindsightReplay | None = None
        self._restored: dict[str, Tensor] = {}

    def attach(self, run: Run) -> None:
        if not run.config.trains_l3p:
            raise InputError(f"{run.folder} does not use L3P: give one such as l3p-pointmaze")
        self._run, explorer = run, run.config.explorer
        if not hasattr(self, "model"):
            walker = None
            if run.config.method != "l3p":
                walker = Explorer(explorer, run.sizes).mean.requires_grad_(False)
            self.model = Reachability(self.config, run.robot, walker, explorer.symmetry)
            self.target = deepcopy(self.model.control).requires_grad_(False)
            self.register_buffer("placed", torch.tensor(False))  # whether the landmarks are

    def prepare(self, run: Run) -> None:
        if self.target.walks:
            weights = Explorer.from_run(run).mean.state_dict()
            for control in (self.model.control, self.target):
                control.actor.load_state_dict(weights)

    @torch.no_grad()
    def artifact_tensors(self) -> dict[str, Tensor]:
        model, landmarks = self.model, self.landmarks()
        steps = model.steps_between(landmarks[:, None], landmarks)
        graph = landmark_graph(
            model.mixture.means, landmarks, steps, self._run.config.planner.cutoff
        )
        weights = {k: v for k, v in self.state_dict().items() if not k.startswith("target.")}
        return weights | {LANDMARK_GRAPH + name: value for name, value in graph.to_dict().items()}

    def restore(self, run: Run, tensors: dict[str, Tensor]) -> None:
        weights = {k: v for k, v in tensors.items() if not k.startswith(LANDMARK_GRAPH)}
        self.load_state_dict(self.target.state_dict(prefix="target.") | weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["replay"] = self.replay.contents() if len(self.replay) else {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.pop("replay", {})

    # Acting

    def deterministic_actor(self) -> TensorDictModule:
        return TensorDictModule(self.model, [*STATE, "subgoal"], ["action"])

    def make_transforms(self, run: Run) -> Compose:
        unplanned = run.config.planner.source == "none"
        source = Unplanned(run.robot.goal_size) if unplanned else Planner.from_run(run)
        return Compose(source).to(self.device)

    @torch.no_grad()
    def landmarks(self) -> Tensor:
        return self.model.decode(self.model.mixture.means)

    def _subgoals(self, extras: int = 0) -> LandmarkPlanner | Unplanned:
        """From the networks as they stand."""
        config = self._run.config.planner
        if config.source == "none" or not self.placed:
            return Unplanned(self._run.robot.goal_size)
        landmarks = self.landmarks()
        if extras:
            landmarks = torch.cat([landmarks, self._sparse_positions(extras)])
        return LandmarkPlanner(self.model, landmarks, config)

    @torch.no_grad()
    def _sparse_positions(self, count: int) -> Tensor:
        positions = self.replay.positions(_CANDIDATES)
        return positions[sparsify(self.model.encode(positions), count)]

    # Experience

    @property
    def replay(self) -> HindsightReplay:
        if self._replay is None:
            config = self.config
            self._replay = HindsightReplay(
                config.buffer, config.relabel, config.horizon, self.device
            )
        if self._restored:
            self._replay.extend(
                TensorDict(self._restored).auto_batch_size_(1)[-self.config.buffer :]
            )
            self._restored = {}
        return self._replay

    def sampler(self, run: Run, validation: bool) -> Sampler:
        if validation:
            evaluation = run.config.evaluation
            env = build_env(
                run.config.env, _VALIDATION_EPISODES, self.device, apart=evaluation.apart
            )
            return partial(self._score, env)
        return partial(next, self._episodes(run))

    def _score(self, env: Any) -> TensorDict:
        return play(TransformedEnv(env, self._subgoals()), self.deterministic_actor())

    def _episodes(self, run: Run) -> Iterator[TensorDict]:
        config = self.config
        short = run.config.env.model_copy(update={"episode_steps": config.episode_steps})
        env = build_env(short, config.num_envs, self.device, apart=0.0)
        state = (*STATE, "desired_goal")
        keys = [*state, "action", *(("next", key) for key in (*state, "done", "diverged"))]
        while True:
            stream = transitions(TransformedEnv(env, self._subgoals(config.extras)), self._explore)
            yield from_rollout(take(stream, config.episode_steps, keys))

    def _explore(self, state: TensorDict) -> TensorDict:
        """A step follows the planner with no noise, or else heads for the goal with noise."""
        config, goal = self.config, state["desired_goal"]
        planning = self._run.config.planner.source != "none" and bool(self.placed)
        planned = torch.rand_like(goal[:, :1]) < config.planned_share * planning
        action = self.model(
            *(state[k] for k in STATE), torch.where(planned, state["subgoal"], goal)
        )
        share = 1.0 if self.env_steps < config.random_steps else config.random_share
        noisy = torch.where(
            torch.rand_like(goal[:, :1]) < share,
            torch.empty_like(action).uniform_(-1, 1),
            (action + config.noise * torch.randn_like(action)).clamp(-1, 1),
        )
        return state.set("action", torch.where(planned, action, noisy))

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """For validation, whose batch is whole episodes of the run's evaluation."""
        success = (batch["goals"] > 0).float().mean()
        steps = self.env_steps if self.trainer.state.fn == "fit" else 0
        return {
            "loss": -success,
            "success": success,
            "ended_at_goal": batch["ended_at_goal"].float().mean(),
            "env_steps": torch.tensor(float(steps)),
        }

    @property
    def steps_per_device(self) -> int:
        return self.config.num_envs * self.config.episode_steps

    # Learning

    def _parts(self) -> dict[str, list[nn.Module]]:
        """What each optimiser trains, in their order."""
        model = self.model
        parts: dict[str, list[nn.Module]] = {
            "critic": [model.control.critic],
            "actor": [model.control.actor],
            "between": [model.between],
            "latent": [model.encoder, model.decoder],
            "mixture": [model.mixture],
        }
        return {
            name: each for name, each in parts.items() if name != "actor" or not self.target.walks
        }

    def configure_optimizers(self) -> Any:
        parts = self._parts().values()
        return [torch.optim.Adam(nn.ModuleList(each).parameters(), fused=True) for each in parts]

    @property
    def learning_rates(self) -> tuple[float, ...]:
        config = self.config
        return (
            *[config.learning_rate] * (len(self._parts()) - 2),
            *[config.latent_learning_rate] * 2,
        )

    def training_step(self, batch: TensorDict) -> None:
        config, model = self.config, self.model
        if len(batch) < self.steps_per_device / 2:
            raise SimulationError("most of L3P's worlds diverged in one rollout")
        self.replay.add_episodes(mostly_moving(batch, config.reach / 5, config.keep_still))
        seen = self.replay.steps(len(batch))
        model.states.update(model.state(*(seen[key] for key in (*STATE, "desired_goal")))[0])
        model.places.update(torch.cat([batch["achieved_goal"], batch["desired_goal"]]))

        self._optimisers = dict(zip(self._parts(), self.optimizers(), strict=True))  # type: ignore[arg-type]
        self._latest: dict[str, Tensor] = {}
        with _denormals_flushed():
            self._update(math.ceil(self.steps_per_device / config.steps_per_update))
        if not self.placed and (self.progress >= config.warm_up or self.trainer.is_last_batch):
            self._place_landmarks()
        self._latest["env_steps"] = torch.tensor(float(self.env_steps + self.rollout_size))
        self.log_dict({f"train/{k}": v for k, v in self._latest.items()}, sync_dist=True)

    def _update(self, times: int) -> None:
        config, model = self.config, self.model
        for number, steps in enumerate(self._minibatches(times)):
            distance = self._learn_control(steps)
            turn, between_turns = divmod(number, config.graph_every)
            if between_turns or self._run.config.planner.source == "none":
                continue
            self._learn_distances(steps, distance)
            if self.placed:
                if turn % _REDRAW_EVERY == 0:
                    sparse = self._sparse_positions(config.mixture_batch)
                self._descend("mixture", -model.mixture(model.encode(sparse).detach()).mean())

    def _minibatches(self, count: int) -> Iterator[dict[str, Tensor]]:
        size = self.config.batch_size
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
        upright = ~self._run.robot.has_fallen(steps["next", "observation"])[:, 0]
        near = (values["next_position"] - goal).norm(dim=-1) <= self.config.reach
        return values | {
            "goal": goal,
            "action": self._run.robot.action_in_body_frame(steps["action"], symmetry),
            "reached": near & upright,
            "upright": upright,
        }

    @torch.no_grad()
    def critic_target(self, steps: dict[str, Tensor]) -> Tensor:
        """clip(r + γ Q̄(s′, π̄(s′, g), g), −C, 0), where r is 0 at the goal and −1 elsewhere."""
        config, features, missed = self.config, steps["next_features"], ~steps["reached"]
        ahead = self.target.steps(features, self.target.action(features, steps["next_state"]))
        later = config.gamma * action_value(ahead, config.gamma)
        later = later if config.must_stay else later * missed
        return (later - missed.float()).clamp(-config.value_bound, 0)

    def _learn_control(self, steps: dict[str, Tensor]) -> Tensor:
        """Steps D and π. Returns D(s, a, g)."""
        config, control, features = self.config, self.model.control, steps["features"]
        distance = control.steps(features, steps["action"])
        value = action_value(distance, config.gamma)
        self._descend("critic", F.mse_loss(value, self.critic_target(steps)))
        if not control.walks:
            action = control.action(features, steps["state"])
            value = action_value(control.steps(features, action), config.gamma)
            self._descend("actor", config.action_penalty * action.square().mean() - value.mean())
        follow = get_ema_multi_avg_fn(1 - config.target_rate)
        follow(list(self.target.parameters()), list(control.parameters()), None)
        return distance.detach()

    def _learn_distances(self, steps: dict[str, Tensor], distance: Tensor) -> None:
        # Q is flat beyond a few horizons, which leaves D free to grow there.
        distance = distance.clamp(max=3 / (1 - self.config.gamma))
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
        scale = self._run.robot.scale  # so that the two terms weigh the same in any maze
        rebuilt = F.mse_loss(model.decode(codes) / scale, pairs / scale)
        return rebuilt + F.mse_loss((codes[0] - codes[1]).square().sum(-1), apart)

    @torch.no_grad()
    def _place_landmarks(self) -> None:
        codes = self.model.encode(self._sparse_positions(self.config.landmarks))
        self.model.mixture.means.copy_(self.trainer.strategy.broadcast(codes.cpu()))
        self.placed.fill_(True)  # type: ignore[operator]

    def _descend(self, part: str, loss: Tensor) -> None:
        """One Adam step. Each loss reaches only some weights, which DDP's own hooks do not allow,
        so the gradients are averaged here."""
        optimiser = self._optimisers[part]
        weights = optimiser.param_groups[0]["params"]
        gradients = torch.autograd.grad(loss, weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        if self.trainer.world_size > 1:
            mean = self.trainer.strategy.reduce(nn.utils.parameters_to_vector(gradients))
            nn.utils.vector_to_parameters(mean, [weight.grad for weight in weights])
        if limit := self.config.max_grad_norm:
            nn.utils.clip_grad_norm_(weights, limit, foreach=True)
        optimiser.step()
        self._latest[f"loss_{part}"] = loss.detach()
