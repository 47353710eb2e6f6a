"""The policy that follows subgoals (section 3.7), and the explorer that comes before it."""

from functools import cached_property, partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.data import Data
from torchrl.envs import Compose, Transform, TransformedEnv

from mirage_tl.config import ExplorerConfig, PolicyConfig
from mirage_tl.data.trajectories import STATE
from mirage_tl.errors import InputError
from mirage_tl.models.encoder import Encoder, states_of
from mirage_tl.models.end_to_end import Representation
from mirage_tl.models.inputs import (
    PRIVILEGED_KEYS,
    ReadOut,
    ReadOutActor,
    actor_keys,
    frame_transforms,
)
from mirage_tl.models.learner import Learner, Wiring
from mirage_tl.models.novelty import Novelty
from mirage_tl.runs import REFRESHED, Run
from mirage_tl.transforms import (
    BodyFrame,
    Planner,
    Privileged,
    RandomHeading,
    Unplanned,
    VisitedPlaces,
)

_STEPS_PER_PLACE = 100
_REFRESHED_GRAPH = f"{REFRESHED}imagination."


class Explorer(Learner):
    """Learns to walk, and collects the data, before there is any graph."""

    stage = "explorer"
    config_type = ExplorerConfig
    config: ExplorerConfig

    def __init__(self, config: ExplorerConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)

    def make_transforms(self, run: Run) -> Compose:
        robot = run.robot
        subgoals: Transform = self.headings(run)
        if self.config.task == "places":
            subgoals = VisitedPlaces(
                robot.goal_size, robot.goal_radius, _STEPS_PER_PLACE, robot.scale
            )
        return Compose(subgoals, BodyFrame(robot, self.config.symmetry)).to(self.device)

    def headings(self, run: Run) -> RandomHeading:
        return RandomHeading(run.robot.goal_size, self.config.heading_steps, run.robot.scale)

    def prepare(self, run: Run) -> None:
        if (source := self.config.start_from) is not None:
            _start_as(self, walker(source, self.config, self.sizes))
        elif self.config.warm_start and run.has("explorer"):
            _start_as(self, Explorer.from_run(run))


def walker(source: str, explorer: ExplorerConfig, sizes: dict[str, int]) -> "PPO":
    """The policy of a run or a shipped agent, provided that this explorer can start as it."""
    policy = PPO.from_run(source)
    if any(policy.sizes[key] != sizes[key] for key in ("body_state", "action")):
        raise InputError(f"explorer.start_from: {source} is the agent of another robot")
    if not policy.config.has_inputs_of(explorer) or policy.config.hidden != explorer.hidden:
        raise InputError(
            f"explorer.start_from: the policy of {source} does not have the explorer's inputs, "
            "symmetry and hidden layers"
        )
    return policy


def _start_as(learner: Learner, source: Learner) -> None:
    if source.config.hidden != learner.config.hidden:
        raise InputError(
            f"the policy's hidden layers {learner.config.hidden} differ from the explorer's "
            f"{source.config.hidden}: make them equal, or set warm_start to false"
        )
    learner.mean.load_state_dict(source.mean.state_dict())
    if learner.wiring.critic_keys == source.wiring.critic_keys:
        learner.value.load_state_dict(source.value.state_dict())


class PPO(Learner):
    """Every row of Table 1, with the options that help an actor to learn from latents."""

    stage = "policy"
    config_type = PolicyConfig
    config: PolicyConfig

    def __init__(self, config: PolicyConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        self.readout: ReadOut | None = None
        self.representation: Representation | None = None
        self.novelty: Novelty | None = None
        if self.config.novelty_bonus:
            self.novelty = Novelty(sum(sizes[key] for key in STATE))

    @cached_property
    def wiring(self) -> Wiring:
        config = self.config
        keys = actor_keys(config)
        return Wiring(
            actor_keys=keys,
            network_keys=("body_state",) if config.readout else keys,
            critic_keys=PRIVILEGED_KEYS if self._privileged_critic else keys,
            gated=config.gated,
        )

    @property
    def _privileged_critic(self) -> bool:
        return self.config.asymmetric_critic or self.config.readout

    def attach(self, run: Run) -> None:
        config = run.config.with_stage("policy", self.config)  # under `fit` they may not fit
        self._robot = run.robot
        if config.policy.readout and self.readout is None:
            self.readout = ReadOut(Encoder.from_run(run), run.robot, config.policy.symmetry)
        if config.policy.end_to_end and self.representation is None:
            self.representation = Representation(run)

    def prepare(self, run: Run) -> None:
        if self.config.offline:
            raise InputError("an offline policy is fitted by configs/offline-policy.yaml")
        if self.config.starts_from(run.config.explorer) and run.has("explorer"):
            _start_as(self, Explorer.from_run(run))
        if self.config.imitation:
            self._teacher = (Explorer.from_run(run),)  # the tuple keeps it out of the state dict

    def artifact_tensors(self) -> dict[str, Tensor]:
        tensors = self.state_dict()
        if self.representation is not None:
            run = self.representation.refresh()
            graph = run.load("imagination").tensors if run.config.planner.uses_graph else {}
            tensors |= {_REFRESHED_GRAPH + name: tensor for name, tensor in graph.items()}
        return tensors

    def restore(self, run: Run, tensors: dict[str, Tensor]) -> None:
        weights = {k: v for k, v in tensors.items() if not k.startswith(_REFRESHED_GRAPH)}
        super().restore(run, weights)
        if self.representation is not None:
            self.representation.run = run.refreshed()

    # Acting

    def actor_network(self) -> nn.Module:
        return self.mean if self.readout is None else ReadOutActor(self.readout, self.mean)

    def network_inputs(self, steps: TensorDict) -> list[Tensor]:
        if self.readout is None:
            return super().network_inputs(steps)
        return [self.readout(steps["latent"], steps["subgoal_latent"])[0]]

    def make_transforms(self, run: Run) -> Compose:
        frame = frame_transforms(self.config, run.robot)
        return Compose(self._subgoals(run), *frame).to(self.device)

    def _subgoals(self, run: Run) -> Transform:
        source: Transform
        if self.representation is not None:
            run = self.representation.run or self.representation.refresh()
        if run.config.planner.source == "none":
            encoder = Encoder.from_run(run) if self.config.sees_latents else None
            source = Unplanned(run.robot.goal_size, encoder)
        else:
            source = self.planner(run)
        if self.representation is not None:
            source.encoder = self.representation.encoder  # it moves between refreshes too
        return source

    def planner(self, run: Run, graph: Data | None = None) -> Transform:
        """The run's planner, able to roll this policy out."""
        planner = Planner.from_run(run, graph)
        if isinstance(planner, Planner):
            frame = Compose(*frame_transforms(self.config, run.robot)).to(self.device)
            planner.policy = partial(self._imagined_action, planner, frame)
        return planner

    def _imagined_action(
        self, planner: Planner, frame: Compose, latent: Tensor, goal: Tensor, goal_latent: Tensor
    ) -> Tensor:
        """The motor command in a state that the forward model imagines, heading for the goal."""
        robot = self._robot
        observation, position = planner.encoder.decode(latent).split(
            (robot.observation_size, robot.goal_size), dim=-1
        )
        values = {"observation": observation, "achieved_goal": position, "latent": latent}
        values |= {"contact_forces": latent.new_zeros(len(latent), robot.contact_size)}
        values |= dict.fromkeys(("subgoal", "desired_goal"), goal)
        values |= dict.fromkeys(("subgoal_latent", "goal_latent"), goal_latent)
        state = self.deterministic_actor()(frame(TensorDict(values, [len(latent)])))
        return frame._inv_call(state)["action"]

    # Experience

    def make_env(self, run: Run, num_envs: int, stagger: bool = False) -> TransformedEnv:
        env = super().make_env(run, num_envs, stagger)
        if self._privileged_critic or self.config.imitation:
            env.insert_transform(-1, Privileged(run.robot, run.config.explorer.symmetry))
        return env

    def adjust(self, env: TransformedEnv, run: Run) -> None:
        super().adjust(env, run)
        config = self.config
        if config.curriculum_share:
            env.base_env.difficulty = min(1.0, self.progress / config.curriculum_share)
        due = self.batches_done and self.batches_done % config.refresh_every == 0
        if self.representation is not None and due:
            self.representation.refresh()
            env.transform[0] = self._subgoals(run).to(self.device)

    @property
    def step_keys(self) -> set[str]:
        config, keys = self.config, super().step_keys
        if config.imitation:
            keys |= {"true_body_state", "true_symmetry"}
            keys |= {"symmetry"} if "body_state" in self.wiring.actor_keys else set()
        if config.novelty_bonus or config.end_to_end:
            keys |= {*STATE, "desired_goal"}
        return keys

    # Learning

    @torch.no_grad()
    def with_advantages(self, rollout: TensorDict) -> TensorDict:
        if self.novelty is not None:
            bonus = self.config.novelty_bonus * self.novelty.bonus(states_of(rollout["next"]))
            rollout = rollout.copy().set(("next", "reward"), rollout["next", "reward"] + bonus)
        steps = super().with_advantages(rollout)
        if self._imitating:
            taught = self._teacher[0].to(self.device).mean(steps["true_body_state"]).clamp(-1, 1)
            steps["taught"] = self._robot.from_body_frame(taught, steps["true_symmetry"].long())
        return steps

    @property
    def _imitating(self) -> float:
        """The share of imitation's first weight that is left."""
        config = self.config
        return config.imitation and max(0.0, 1 - self.progress / config.imitation_share)

    def minibatch_losses(self, steps: TensorDict) -> dict[str, Tensor]:
        if self.representation is not None:
            steps = self.representation.encode(steps)
        losses = super().minibatch_losses(steps)
        if self._imitating:
            command = steps["loc"]
            if "symmetry" in steps:
                command = self._robot.from_body_frame(command, steps["symmetry"].long())
            # KL(π ‖ teacher), for two Gaussians with one deviation
            gap = ((command - steps["taught"]) / steps["scale"].detach()).square().sum(-1) / 2
            losses["loss_imitation"] = self.config.imitation * self._imitating * gap.mean()
        if self.novelty is not None:
            losses["loss_novelty"] = self.novelty(states_of(steps)).mean()
        if self.representation is not None:
            losses["loss_representation"] = self.representation.own_loss()
        return losses

    def policy_parameters(self) -> list[nn.Parameter]:
        others = set() if self.representation is None else set(self.representation.parameters())
        return [each for each in super().policy_parameters() if each not in others]

    def configure_optimizers(self) -> Any:
        optimisers = super().configure_optimizers()
        if self.representation is not None:
            rate = self.config.encoder_learning_rate
            optimisers.append(torch.optim.Adam(self.representation.parameters(), rate, fused=True))
        return optimisers

    @property
    def learning_rates(self) -> tuple[float, ...]:
        adam, *muon = super().learning_rates
        # Copying a teacher is supervised learning, which bears far larger steps than PPO does.
        boost = 1 + self.config.imitation_boost * self._imitating
        encoder = [] if self.representation is None else [self.config.encoder_learning_rate]
        return (adam, *(rate * boost for rate in muon), *encoder)
