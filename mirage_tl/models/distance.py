"""The temporal encoder's objective in goal space, as the metric of a run whose states have one."""

from typing import Literal

import torch
from tensordict import TensorDict

from mirage_tl.data.modules import PairData
from mirage_tl.envs.specs import Specs
from mirage_tl.models.temporal import TemporalEncoder, speeds
from mirage_tl.parts.values import Positive


class GoalDistance(TemporalEncoder):
    """Maps goals to points whose distances count steps, as far as `reach`. The graph adds them up.

    Its unit is then set to the length of a step in goal space. So the look-ahead and the reward for
    progress mean the same under this metric as under the Euclidean one.
    """

    stage = "distance"

    steps = 1500
    latent_size = 8
    hidden = (64, 64)
    reach: Positive = 40.0
    """The steps beyond which spreading pays nothing. To unroll a whole maze would bend the short
    distances, which are the ones that a planner and its reward use."""
    when: Literal["never", "explored", "always"] = "never"
    """On which data `metric: auto` is this, and not Euclidean. `explored` is the run's own, whole
    and seen as it is: other data may have gaps, across which no count of steps can be learned."""

    @property
    def reach_in_steps(self) -> float:
        return self.reach

    def applies(self, specs: Specs, planner_source: str, damage_kind: str, view_size: int) -> bool:
        is_whole = specs.states is None and damage_kind == "none" and not view_size
        is_wanted = self.when == "always" or (self.when == "explored" and is_whole)
        has_graph = planner_source in ("graph", "forward", "inverse")
        return is_wanted and has_graph and specs.has_position

    def check(self, specs: Specs) -> None:
        """Any goal space will do."""

    def build(self, specs: Specs) -> None:
        super().build(specs.changed(observation=specs.goal))

    def prepare(self, trajectories: TensorDict) -> None:
        super().prepare(_in_goal_space(trajectories))

    def datamodule(self, trajectories: TensorDict) -> PairData:
        return super().datamodule(_in_goal_space(trajectories))

    @torch.no_grad()
    def on_fit_end(self) -> None:
        before, after, steps = (each.to(self.device) for each in self._pairs)
        learned = speeds(self.encode(before), self.encode(after), steps)
        self.scale *= speeds(before, after, steps).mean() / learned.mean()


def _in_goal_space(trajectories: TensorDict) -> TensorDict:
    rows = trajectories.select("episode")
    return rows.set("observation", trajectories["achieved_goal"])
