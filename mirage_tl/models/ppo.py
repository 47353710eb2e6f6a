"""The policy that follows subgoals (section 3.7), and the explorer that comes before it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import Compose, Transform

from mirage_tl.data.modules import Rollouts
from mirage_tl.data.trajectories import Encodes
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.graph.metric import Metric
from mirage_tl.models.learner import Extension, Learner, Wiring
from mirage_tl.models.readout import ReadOut, ReadOutActor
from mirage_tl.models.remedies import Curriculum, EndToEnd, Imitation, Novelty
from mirage_tl.parts.values import AUTO, Auto, Count, Fraction, NumEnvs, Positive, Weight
from mirage_tl.transforms import BodyFrame, Compass, Privileged, RandomHeading, VisitedPlaces
from mirage_tl.transforms.base import ClipAction
from mirage_tl.transforms.body_frame import Flatten

_STEPS_PER_PLACE = 100
_PRIVILEGED_KEYS = ("true_body_state", "achieved_goal", "desired_goal")


class Explorer(Learner):
    """Learns to move where it is told, so as to collect data before there is any graph."""

    stage = "explorer"

    steps = 600_000
    batch_size = 1024
    num_envs: Auto[NumEnvs] = AUTO
    """Environments on each device. `auto` is 512, or 16 if they take turns."""
    muon_learning_rate = 6e-3
    final_learning_rate_ratio = 1.0
    noise = 0.28
    final_noise = 0.24
    goal_bonus = 0.0
    fall_penalty = 1.0
    final_fall_penalty = 1.0
    exact_share = 0.0
    start_from: str | None = None
    """A run folder or shipped agent whose policy it starts as, in place of learning to walk."""
    warm_start: bool = False
    """Under `fit`, start from the explorer that the run has."""
    task: Literal["headings", "places"] = "headings"
    """It learns to follow random headings, or to reach places where other robots were."""
    heading_steps: Count = 50
    """The mean number of steps between changes of heading."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return super().defaults(specs) | ({} if specs.serial else {"num_envs": 512})

    def applies(self, specs: Specs, method: str, policy_imitation: float | None) -> bool:
        is_wanted = specs.states is None or self.start_from is not None or bool(policy_imitation)
        return is_wanted and specs.has_position and method != "l3p"

    def check(self, robot: Robot, start_policy: Any) -> None:
        super().check()
        if self.start_from is None or start_policy is None:
            return
        network = getattr(start_policy, "mean", None)
        if network is None or not start_policy.shares_layers_with(self):
            raise InputError(
                f"explorer.start_from: the policy of {self.start_from} does not have the "
                "explorer's inputs, symmetry and hidden layers"
            )
        widths = len(network.normaliser.mean), network.layers[-1].out_features
        if widths != (robot.body_state_size, robot.action_size):
            raise InputError(f"explorer.start_from: {self.start_from} is another robot's agent")

    def build(self, robot: Robot) -> None:
        self.robot = robot
        widths = {"body_state": robot.body_state_size, "action": robot.action_size}
        self.build_networks(Wiring(), widths)

    def prepare(self, start_policy: Any = None) -> None:
        if start_policy is not None:
            self.start_as(start_policy)

    def datamodule(self, task: Task) -> Rollouts:
        return self.initialise(task=task).rollouts(task, partial(self.guided, self.task))

    def transforms(self) -> list[Transform]:
        return [BodyFrame(self.robot, self.symmetry)]

    def guided(self, towards: str) -> Compose:
        """Its transforms, after a source of `headings` or of `places` as subgoals."""
        robot = self.robot
        subgoals: Transform = RandomHeading(robot.goal_size, self.heading_steps, robot.scale)
        if towards == "places":
            subgoals = VisitedPlaces(
                robot.goal_size, robot.goal_radius, _STEPS_PER_PLACE, robot.scale
            )
        return Compose(subgoals, *self.transforms()).to(self.device)


class PPO(Learner):
    """Every row of Table 1. The remedies of section 6.1 are extensions that its settings add."""

    state: Literal["raw", "latent"] = "raw"
    """How the actor sees its state: RS or LS in Table 1."""
    subgoal: Literal["raw", "latent", "none"] = "raw"
    """How it sees its subgoal: RSG or LSG."""
    goal: Literal["raw", "latent", "none"] = "none"
    """How it sees its goal: RG or LG."""
    frame: Auto[Literal["body", "compass", "world"]] = AUTO
    """A raw state's frame: on the body and turning with it, on it with fixed axes, or fixed. `auto`
    is `body` if states have a position."""
    position: bool = False
    """A raw state includes its position."""
    contact_forces: bool = False
    """A raw state includes the contact forces, as the reference environment's 105 values do."""
    gated: bool = False
    """Hidden layers are products of two linear maps, one through SiLU: they can rotate vectors."""
    warm_start: bool = True
    """Start from the explorer's networks, if the run has an explorer with the same inputs."""
    readout: bool = False
    """The actor decodes its latents with the frozen decoder, and acts on the raw values."""
    asymmetric_critic: bool = False
    """The critic sees the raw state, subgoal and goal, whatever the actor sees."""
    imitation: Weight = 0.0
    """The weight, at the start, of the distance from the explorer's action for the subgoal."""
    imitation_share: Annotated[Fraction, Field(gt=0)] = 1.0
    """That weight falls linearly to 0 over this share of the steps."""
    imitation_boost: Weight = 6.0
    """Muon's rate is 1 + this times higher while imitating, and falls back with the weight."""
    novelty_bonus: Weight = 0.0
    """The weight of random network distillation's reward."""
    curriculum_share: Fraction = 0.0
    """Training goals start near, and spread to the whole maze over this share of the steps."""
    end_to_end: bool = False
    """PPO trains the encoder too, and the graph and world models follow it."""
    encoder_learning_rate: Positive = 1e-4
    """Adam's rate for the encoder and world models in end-to-end training, at the start."""
    refresh_every: Count = 10
    """Rollouts between rebuilds of the graph in end-to-end training."""
    extensions: Sequence[Extension] = ()
    """Further additions to training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.goal == self.subgoal == "none":
            raise InputError("goal and subgoal are both none, so the actor could not know its task")
        if self.readout and {self.state, self.subgoal, self.goal} != {"latent"}:
            raise InputError("readout decodes latents: state, subgoal and goal must all be latent")
        if self.end_to_end and "latent" not in (self.state, self.goal):
            raise InputError(
                "end_to_end needs a latent state or goal, for gradients to reach the encoder"
            )
        if self.end_to_end and self.readout:
            raise InputError("end_to_end moves the latents, which a frozen readout cannot follow")

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return super().defaults(specs) | {"frame": "body" if specs.has_position else "world"}

    def check(
        self,
        specs: Specs,
        planner_source: str,
        view_size: int,
        encoder_position_weight: float | None,
        explorer_settings: Explorer | None,
    ) -> None:
        super().check()
        if (planner_source == "none") != (self.subgoal == "none"):
            raise InputError(
                f"policy.subgoal is {self.subgoal}, but planner.source=none gives no subgoal"
                if planner_source == "none"
                else "with policy.subgoal=none the actor would never see the plan: set "
                "planner.source=none"
            )
        if planner_source == "landmarks" and self.sees_latents:
            raise InputError("landmarks guide a PPO policy that has raw inputs")
        if self.readout and not encoder_position_weight:
            raise InputError("policy.readout decodes subgoals: set encoder.position_weight above 0")
        has_graph = planner_source not in ("none", "landmarks", "motion")
        if view_size and (not has_graph or self.goal == "raw" or self.sees_latents):
            raise InputError(
                "view.size hides the goal's position: it needs a graph, raw inputs and no goal"
            )
        is_placed = self.frame != "world" or self.position or self.readout or self.asymmetric_critic
        if is_placed and not specs.has_position:
            raise InputError(
                "states have no position, which this frame, position, readout or critic needs"
            )
        if not (explorer := explorer_settings):
            if self.imitation:
                raise InputError("policy.imitation needs an explorer, and this run has none")
        elif self._starts_from(explorer) and self.hidden != explorer.hidden:
            raise InputError(
                "policy.hidden differs from explorer.hidden: match them, or set warm_start=false"
            )

    def unused(self, explorer_settings: Explorer | None) -> set[str]:
        teaches = self.imitation or (explorer_settings and self._starts_from(explorer_settings))
        used = {"explorer": teaches, "encoder": self.sees_latents}
        used |= dict.fromkeys(("trajectories", "models", "remap"), self.end_to_end)
        return {name for name, is_used in used.items() if not is_used}

    # What the actor sees

    @property
    def sees_latents(self) -> bool:
        return "latent" in (self.state, self.subgoal, self.goal)

    @property
    def _frame(self) -> str:
        """A frame on the body would tell an actor with a latent state where that body is."""
        return self.frame if self.state == "raw" else "world"

    @property
    def _aimed(self) -> bool:
        """Whether the point that the actor heads for is raw, so that a frame can express it."""
        return (self.goal if self.subgoal == "none" else self.subgoal) == "raw"

    def _actor_keys(self) -> tuple[str, ...]:
        frame, raw = self._frame, self.state == "raw"
        shown = {
            "latent": not raw,
            "body_state": frame == "body",
            "observation": raw and frame != "body",
            "contact_forces": raw and self.contact_forces,
            "achieved_goal": raw and self.position,
            "bearing": frame == "compass" and self._aimed,
            "subgoal": frame == "world" and self.subgoal == "raw",
            "subgoal_latent": self.subgoal == "latent",
            "desired_goal": self.goal == "raw",
            "goal_latent": self.goal == "latent",
        }
        return tuple(key for key, wanted in shown.items() if wanted)

    def _sees_as(self, explorer: Explorer) -> bool:
        inputs = self.readout or (self._actor_keys() == ("body_state",) and self._aimed)
        layers = not (self.gated or self.network or explorer.network)
        return inputs and layers and self.symmetry == explorer.symmetry

    def _starts_from(self, explorer: Explorer) -> bool:
        return self.warm_start and self._sees_as(explorer)

    def shares_layers_with(self, explorer: Explorer) -> bool:
        return self._sees_as(explorer) and self.hidden == explorer.hidden

    def build(self, specs: Specs, robot: Robot, encoder: Any = None) -> None:
        self.robot = robot
        vars(self)["encoder"] = encoder  # not as a child, which would be trained and saved
        goal, shapes = math.prod(specs.goal), {"observation": specs.observation}
        shapes |= dict.fromkeys(("achieved_goal", "subgoal", "desired_goal"), specs.goal)
        widths = {"action": specs.action, "contact_forces": robot.contact_size, "bearing": goal + 1}
        if specs.has_position:
            widths |= dict.fromkeys(("body_state", "true_body_state"), robot.body_state_size)
        if self.sees_latents:
            widths |= dict.fromkeys(
                ("latent", "subgoal_latent", "goal_latent"), encoder.latent_size
            )
        self._images = {k: shapes[k] for k in self._actor_keys() if len(shapes.get(k, ())) > 1}
        keys = tuple(f"flat_{key}" if key in self._images else key for key in self._actor_keys())
        for key, shape in shapes.items():
            widths[key] = widths[f"flat_{key}"] = math.prod(shape)
        critic_keys = _PRIVILEGED_KEYS if self.asymmetric_critic or self.readout else keys
        wiring = Wiring(keys, ("body_state",) if self.readout else keys, critic_keys)
        self.build_networks(wiring, widths, self.gated)
        self.decoding = ReadOut(encoder, robot, self.symmetry) if self.readout else None

    def transforms(self) -> list[Transform]:
        if self._frame == "body":
            return [BodyFrame(self.robot, self.symmetry, self._aimed)]
        if "bearing" in self.wiring.actor_keys:
            return [Compass(self.robot.goal_size, self.robot.scale), ClipAction()]
        return [Flatten(self._images), ClipAction()] if self._images else [ClipAction()]

    def latent_encoder(self) -> Encodes | None:
        return vars(self)["encoder"]

    def actor_network(self) -> nn.Module:
        return self.mean if self.decoding is None else ReadOutActor(self.decoding, self.mean)

    def network_inputs(self, steps: TensorDict) -> list[Tensor]:
        if self.decoding is None:
            return super().network_inputs(steps)
        return [self.decoding(steps["latent"], steps["subgoal_latent"])[0]]

    # Training

    def prepare(
        self,
        explorer: Explorer | None = None,
        trajectories: TensorDict | None = None,
        models: dict[str, Any] | None = None,
        remap: Callable[..., Any] | None = None,
    ) -> None:
        if explorer and self._starts_from(explorer):
            self.start_as(explorer)
        added = self.additions
        if self.imitation:
            added["imitation"] = Imitation(
                weight=self.imitation, share=self.imitation_share, muon_boost=self.imitation_boost
            ).build(explorer)
        if self.novelty_bonus:
            added["novelty"] = Novelty(weight=self.novelty_bonus).build(self.specs)
        if self.curriculum_share:
            added["curriculum"] = Curriculum(share=self.curriculum_share)
        if self.end_to_end:
            added["end_to_end"] = EndToEnd(
                learning_rate=self.encoder_learning_rate, refresh_every=self.refresh_every
            ).build(models, trajectories, remap)
        added.update({f"own_{number}": each for number, each in enumerate(self.extensions)})

    def datamodule(
        self,
        task: Task,
        planner: Transform | None = None,
        metric: Metric | None = None,
        explorer_symmetry: bool = True,
    ) -> Rollouts:
        self.initialise(task=task, encoder=getattr(planner, "encoder", None))
        transforms = partial(self.all_transforms, planner, self.robot)
        is_privileged = self.imitation or self.wiring.critic_keys == _PRIVILEGED_KEYS
        privileged = [Privileged(self.robot, explorer_symmetry)] if is_privileged else []
        return self.rollouts(task, transforms, metric, privileged)

    def artifact_tensors(self) -> dict[str, Tensor]:
        replaced = self.additions["end_to_end"].replacements() if self.end_to_end else {}
        return super().artifact_tensors() | replaced
