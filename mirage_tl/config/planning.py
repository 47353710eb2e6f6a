"""The settings of the graph, of what is added to it, and of planning over it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mirage_tl.config.data import Worlds
from mirage_tl.settings import (
    Count,
    Positive,
    Section,
    Weight,
    Whole,
)

MAX_NODES = 4096  # the planner holds nodes x nodes tables


class GraphConfig(Section):
    nodes: Annotated[Count, Field(ge=2, le=MAX_NODES)] = 400
    """K of k-means. By default at least 25 for each floor cell, or for as much covered by data."""
    latents: Literal["masked", "full", "none"] = "masked"
    """Cluster the latents of positions alone, or of whole states, or plain goal space."""
    iterations: Count = 25
    """Of k-means."""
    even: bool = False
    """Start k-means from clusters of positions. Latent distance follows time, so nodes otherwise
    crowd where the robot is slow. The default for a dataset that was not explored here."""
    span: Count = 8
    """An edge joins nodes visited within this many steps. Above 1, routes are straighter."""
    min_count: Count = 1
    """An edge must be walked this often, so that one misread state makes none."""
    directed: bool = False
    """Keep an edge only in the direction in which it was walked."""
    weights: Literal["distance", "unit"] = "distance"
    """An edge costs the distance between its nodes' mean positions, or 1."""
    clearance: Positive = 1.25
    """A node's exposure is the share of the space within this many metres that no data reached."""
    exposure_cost: Weight = 6.0
    """Distances are multiplied by 1 + this x exposure, which keeps routes off the walls."""


class ImaginationConfig(Section):
    cut_into: Count = 1
    """First cut the graph into this many parts, as the paper does to give imagination work."""
    forward: bool = True
    """Add local edges by rolling sampled actions through the forward model."""
    inverse: bool = True
    """Bridge the graph's gaps, as the `bridging` settings say."""
    samples: Count = 32
    """Action sequences rolled out from each node."""
    steps: Count = 6
    """The length of each."""
    min_votes: Count = 3
    """A forward edge is kept if it is imagined this many times."""
    cost: Positive = 3.0
    """An edge from the latent world models costs this many times its length."""


class BridgingConfig(Section):
    method: Literal["checked", "paper", "random", "nearest", "knn", "radius"] = "checked"
    """How `imagination.inverse` crosses gaps: by proposals that the forward ensemble checks, by
    the paper's unchecked waypoints, or by a baseline. `knn` and `radius` need torch-cluster."""
    max_length: Positive = 10.0
    """Of a bridge, in metres."""
    detour: Annotated[Positive, Field(ge=1)] = 2.0
    """Two nodes need a bridge if their route is this many times as long, and a metre more."""
    max_doubt: Positive = 0.5
    """The most that the ensemble's miss and disagreement may add up to. It is doubled for a bridge
    between nodes that have no route at all."""
    budget: Whole | None = None
    """The most bridges that a baseline adds. By default, as many as `checked` would."""
    space: Literal["latent", "position"] = "latent"
    """Where `nearest`, `knn` and `radius` measure distance."""
    neighbours: Annotated[Count, Field(lt=100)] = 32
    """k, for `knn`."""
    radius: Positive = 1.0
    """For `radius`."""
    planted: list[tuple[float, float, float, float]] = []
    """Unchecked edges to test feedback with: each joins the nodes nearest (x, y) and (x', y')."""


class PlannerConfig(Section):
    source: Literal["graph", "forward", "inverse", "landmarks", "motion", "none"] = "graph"
    """Subgoals come from the learned graph with both world models or with one of them, from
    L3P's landmarks, from motion planning on the true maze, or from nowhere."""
    mode: Literal["lookahead", "threshold", "commit"] = "lookahead"
    """Choose a subgoal at every step, hold it until it is reached (Algorithm 1), or hold it for the
    steps that it should take and then bar it. That is L3P's rule, and the default for landmarks."""
    lookahead: Positive = 1.75
    """Metres along the route to the subgoal."""
    threshold: Positive = 0.25
    """δ: the distance in latent space within which a subgoal is reached."""
    bridge: Literal["inverse", "forward", "none"] = "inverse"
    """The world model that imagines a route where the graph has none."""
    forward_actions: Literal["random", "policy"] = "random"
    """What an agent's planner rolls through the forward model to bridge a gap."""
    max_subgoals: Count | None = None
    """In threshold mode, aim at the goal after this many subgoals."""
    pace: Positive = 0.2
    """Metres a step, from which `commit` mode predicts the steps on a graph that lacks them."""
    cutoff: Positive | None = 40.0
    """κ: landmarks are joined, and chosen, only within this many steps."""
    direct: Weight = 10.0
    """Among landmarks, a goal within this many steps is aimed at with no search."""
    temperature: Positive = 1.1
    """τ, of the soft Floyd search."""

    @property
    def uses_graph(self) -> bool:
        """Whether it needs MIRAGE's graph."""
        return self.source not in ("landmarks", "motion", "none")

    @model_validator(mode="after")
    def _landmarks_commit(self) -> Self:
        if self.source == "landmarks":
            self.derive(mode="commit")
            if self.mode == "threshold":
                raise ValueError("landmarks have no threshold mode: choose commit or lookahead")
        return self

    @model_validator(mode="after")
    def _bridges_with_its_own_model(self) -> Self:
        if self.source in ("forward", "inverse") and self.bridge != "none":
            self.bridge = self.source
        return self


class FeedbackConfig(Section):
    when: Literal["bridged", "always", "never"] = "bridged"
    """On which graphs the planner watches its edges, replans at a stall, and learns in practice."""
    patience: Count = 40
    """A subgoal is dropped after this many steps with no progress."""
    num_envs: Worlds = 96
    """Worlds that practise with the trained policy."""
    rounds: Whole = 4
    """Of practice. The graph is revised after each."""
    steps: Count = 200
    """Of each world in a round."""
