"""The stages that edit the graph, plan over it, and revise it by execution feedback."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from torch_geometric.data import Data
from torchrl.envs import Transform
from tqdm import trange

from mirage_tl.data.rollouts import transitions
from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import SERIAL_ENVS, Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.graph.edits import GraphEdit, cut, with_new_edges
from mirage_tl.graph.feedback import revised
from mirage_tl.graph.imagination import forward_edges, with_inverse_edges
from mirage_tl.graph.metric import Metric
from mirage_tl.graph.unconfirmed import with_tolls, without_tolls
from mirage_tl.maze.bridges import Bridger, count_bridges, with_planted
from mirage_tl.maze.roadmap import roadmap
from mirage_tl.models.learner import Learner
from mirage_tl.models.policy import Policy, with_transforms
from mirage_tl.parts.base import Stage, call
from mirage_tl.parts.values import AUTO, Auto, Count, NumEnvs, Positive, Weight, Whole, seed_for
from mirage_tl.runs import ranks
from mirage_tl.transforms.imagined_routes import ForwardRoutes, InverseRoutes, PolicyRoutes
from mirage_tl.transforms.landmarks import Search
from mirage_tl.transforms.monitor import StallTest
from mirage_tl.transforms.planner import Planner
from mirage_tl.transforms.rules import Commit, Radius, Rule, Threshold
from mirage_tl.transforms.view import View

_RULES: dict[str, type[Rule]] = {
    "lookahead": Rule,
    "radius": Radius,
    "threshold": Threshold,
    "commit": Commit,
}


class Imagination(Stage):
    """Applies a list of edits to the observed graph (section 3.5).

    Routes then take an imagined edge only where observed ones give no route.
    """

    cut_into: Count = 1
    """First cut the graph into this many parts, as the paper does to give imagination work."""
    forward: Auto[bool] = AUTO
    """Add local edges by rolling sampled actions through the forward model. `auto` does so if the
    data has actions."""
    inverse: Auto[bool] = AUTO
    """Bridge the graph's gaps, as the `bridging` settings say. `auto` does so in a plane."""
    samples: Count = 32
    """Action sequences rolled out from each node."""
    steps: Count = 6
    """The length of each sequence."""
    min_votes: Count = 3
    """A forward edge is kept if it is imagined this many times."""
    cost: Positive = 3.0
    """An edge from the latent world models costs this many times its length."""
    edits: Sequence[GraphEdit] = ()
    """Further edits, which come last."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return {"forward": specs.has_actions, "inverse": specs.has_position and specs.goal == (2,)}

    def check(self, graph_nodes: int | None) -> None:
        if graph_nodes and self.cut_into > graph_nodes:
            raise InputError("imagination.cut_into is more than graph.nodes")

    def unused(self, planner_source: str, bridging_method: str) -> set[str]:
        crosses = self.inverse and planner_source != "forward"
        is_baseline = crosses and bridging_method not in ("checked", "paper")
        used = {
            "forward": self.forward and planner_source != "inverse" and not is_baseline,
            "inverse": crosses and bridging_method == "paper",
            "bridging": crosses,
        }
        return {name for name, is_used in used.items() if not is_used}

    def build(
        self,
        graph: Data,
        metric: Metric,
        forward: Any = None,
        inverse: Any = None,
        bridging: Bridger | None = None,
        bridging_planted: Sequence[Sequence[float]] = (),
    ) -> Data:
        edits: list[Callable[[Data], Data]] = [without_tolls, partial(cut, parts=self.cut_into)]
        if forward:
            edits.append(partial(self._with_forward_edges, model=forward, metric=metric))
        if inverse:
            edits.append(partial(with_inverse_edges, model=inverse, cost=self.cost, metric=metric))
        if bridging:
            edits += [bridging.without_uncertain, bridging]
        if bridging_planted:
            edits.append(partial(with_planted, ends=bridging_planted, metric=metric))
        edits += [*self.edits, with_tolls]
        for edit in edits:
            graph = edit(graph)
        return graph

    def _with_forward_edges(self, graph: Data, model: Any, metric: Metric) -> Data:
        edges = forward_edges(graph, model, self.samples, self.steps, self.min_votes)
        return with_new_edges(graph, edges, self.cost, metric)


class Planning(Stage):
    """Gives the transform that adds subgoals, or None if there is no planner."""

    stored = False
    on_demand = ("forward", "inverse")

    source: Auto[Literal["graph", "forward", "inverse", "landmarks", "motion", "none"]] = AUTO
    """Subgoals come from the learned graph with both world models or with one of them, from L3P's
    landmarks, from motion planning on the true maze, or from nowhere. `auto` follows `method`."""
    mode: Literal["auto", "lookahead", "radius", "threshold", "commit"] | Rule = AUTO
    """Choose a subgoal at every step, measured along the route or in a straight line; hold it until
    it is reached (Algorithm 1); hold it for the steps that it should take and then bar it (L3P); or
    follow a rule of your own. `auto` is `commit` for landmarks, and else `lookahead`."""
    lookahead: Auto[Positive] = AUTO
    """The distance along the route to the subgoal. `auto` is 1.75 m, or else 1.75 typical edges."""
    threshold: Positive = 0.25
    """δ: the distance in latent space within which a subgoal is reached."""
    bridge: Literal["inverse", "forward", "none"] = "inverse"
    """The world model that imagines a route where the graph has none. It is trained only then."""
    forward_actions: Literal["random", "policy"] = "random"
    """What an agent's planner rolls through the forward model to bridge a gap."""
    max_subgoals: Count | None = None
    """In threshold mode, aim at the goal after this many subgoals."""
    pace: Auto[Positive] = AUTO
    """The distance of a step, from which `commit` predicts a hold. `auto` is 0.2 m."""
    cutoff: Positive | None = 40.0
    """κ: landmarks are joined, and chosen, only within this many steps."""
    direct: Weight = 10.0
    """Among landmarks, a goal within this many steps is aimed at with no search."""
    temperature: Positive = 1.1
    """τ, of the soft Floyd search."""

    def defaults(self, specs: Specs, method: str, metric_in_goal_units: bool) -> dict[str, Any]:
        self.resolve({"source": "landmarks" if method == "l3p" else "graph"})
        mode = {"mode": "commit" if self.source == "landmarks" else "lookahead"}
        is_in_metres = specs.has_position and metric_in_goal_units
        return mode | self._lengths(specs.scale) if is_in_metres else mode

    def _lengths(self, unit: float) -> dict[str, Any]:
        return {"lookahead": 1.75 * unit, "pace": 0.2 * unit}

    def check(self, task_layout: Any) -> None:
        if self.source == "landmarks" and self.mode not in ("commit", "lookahead"):
            raise InputError("with landmarks, planner.mode is commit or lookahead")
        if self.source == "motion" and task_layout is None:
            raise InputError("planner.source=motion needs a maze")

    @property
    def search(self) -> Search | None:
        """How landmarks are planned over, if they are."""
        search = Search(self.mode == "commit", self.cutoff, self.direct, self.temperature)
        return search if self.source == "landmarks" else None

    @property
    def _world_model(self) -> str:
        is_restricted = self.source in self.on_demand and self.bridge != "none"
        return self.source if is_restricted else self.bridge

    def unused(self) -> set[str]:
        used = {
            "none": set(),
            "landmarks": {"l3p"},
            "motion": {"encoder", "task_layout", "graph_exposure_cost", "graph_weights"},
        }
        shared = {"specs", "robot", "metric"}
        learned = {"encoder", "imagination", "view", "feedback_when", "feedback_patience"}
        return self.needs().keys() - shared - used.get(self.source, learned | {self._world_model})

    def build(
        self,
        specs: Specs,
        robot: Robot,
        metric: Metric,
        encoder: Any = None,
        imagination: Data | None = None,
        l3p: Any = None,
        forward: Callable[[], Any] | None = None,
        inverse: Callable[[], Any] | None = None,
        view: View | None = None,
        feedback_when: str = "never",
        feedback_patience: int = 40,
        task_layout: Any = None,
        graph_exposure_cost: float = 0.0,
        graph_weights: str = "distance",
    ) -> Transform | None:
        if self.source in ("none", "landmarks"):
            return self.search and l3p.planner(self.search).expecting(specs, robot.contact_size)
        graph = imagination
        if self.source == "motion":
            encode = encoder.cpu().encode_goal
            graph = roadmap(task_layout, encode, graph_exposure_cost, graph_weights == "unit")
        if graph is None or encoder is None:
            raise InputError("the planner needs the `encoder` and `imagination` stages")
        unit = specs.scale
        if not (specs.has_position and metric.in_goal_units):
            unit = float(metric.lengths(graph, graph.edge_index).median().nan_to_num(1.0))
        self.resolve(self._lengths(unit))
        rule = call(_RULES[self.mode], vars(self)) if isinstance(self.mode, str) else self.mode
        is_monitored = feedback_when == "always" or (
            feedback_when == "bridged" and "bridge" in graph
        )
        stall = StallTest(feedback_patience, robot.has_fallen, unit) if is_monitored else None
        routes: Any = PolicyRoutes if self.forward_actions == "policy" else ForwardRoutes
        routes, model = (routes, forward) if forward else (InverseRoutes, inverse)
        imagine = model and (lambda: routes(model()))
        sensor = view.sensor("planner") if view else None
        planner = Planner(encoder, graph, metric, rule, imagine, sensor, stall)
        return planner.expecting(specs, robot.contact_size)


class Feedback(Stage):
    """Execution feedback: the trained policy walks the graph, which learns what can be walked.

    It tries unconfirmed edges wherever they promise a shorter way, which no other stage does.
    Where a bridge fails, another is laid, unless no round is left to test it.
    """

    every_rank = True
    on_demand = ("bridging",)

    when: Literal["bridged", "always", "never"] = "bridged"
    """On which graphs the planner counts its edges' successes and plans round a stall.
    `bridged` is those with a bridge, or with an imagined way back."""
    patience: Count = 40
    """A subgoal is dropped after this many steps with no progress."""
    num_envs: Auto[NumEnvs] = AUTO
    """Environments on each device. `auto` is 96, or 16 if they take turns."""
    rounds: Whole = 4
    """Rounds of walking. The graph is revised after each."""
    steps: Count = 200
    """Steps of each environment in a round."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return {"num_envs": SERIAL_ENVS if specs.serial else 96}

    def applies(self, planner_source: str) -> bool:
        return self.rounds > 0 and planner_source in ("graph", "forward", "inverse")

    def unused(self, imagination_inverse: bool, planner_source: str) -> set[str]:
        return set() if imagination_inverse and planner_source != "forward" else {"bridging"}

    @property
    def env_steps(self) -> int:
        return self.num_envs * self.rounds * self.steps * ranks.count()

    def build(
        self,
        policy: Policy,
        task: Task,
        robot: Robot,
        planner_for: Callable[[Data | None], Any],
        seed: int,
        bridging: Callable[[], Bridger] | None = None,
        progress: bool = False,
    ) -> Data | None:
        """The revised graph, or None for one that feedback does not apply to."""
        if not (planner := planner_for(None)).monitor:
            return None
        if ranks.number():  # its own environments
            torch.manual_seed(seed_for(seed, "feedback", ranks.number()))
        env, graph = self._env(policy, task, robot, planner), without_tolls(planner.graph)
        stream = transitions(env, policy.actor())
        for number in trange(self.rounds, desc="feedback", unit="round", disable=not progress):
            planner = policy.all_transforms(planner_for(graph), robot)[0].clone()
            env.transform[0] = planner
            for _ in islice(stream, self.steps):
                pass
            before = count_bridges(graph)
            attempts, successes = map(ranks.summed, planner.monitor.counts())
            graph = revised(graph, attempts, successes, planner.metric)
            lost = before - count_bridges(graph)
            if bridging and lost and number < self.rounds - 1:
                bridged = partial(bridging(), graph, budget=lost)
                graph = ranks.on_first(lambda: bridged().cpu()).to(policy.device)  # noqa: B023
        return with_tolls(graph)

    def _env(self, policy: Policy, task: Task, robot: Robot, planner: Planner) -> Any:
        """For PPO, its training episodes: on Euler steps, and ended by a fall."""
        transforms = policy.all_transforms(planner, robot)
        if not isinstance(policy, Learner):
            return with_transforms(task.env(self.num_envs, policy.device), transforms)
        env = policy.training_env(task, transforms, self.num_envs, planner.metric)
        if isinstance(env.base_env, GoalEnv) and policy.exact_share < 1:
            env.base_env.set_integrator("euler")
        return env
