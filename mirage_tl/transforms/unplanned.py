"""What stands in the planner's place in the baselines that have none."""

from torchrl.data import TensorSpec

from mirage_tl.data.trajectories import Encodes
from mirage_tl.transforms.base import Inputs, Observer, Values


class Unplanned(Observer):
    """Adds the goal itself as the `subgoal` and, given an encoder, `latent` and `goal_latent`."""

    is_pure = True

    def __init__(self, goal_size: int | TensorSpec, encoder: Encodes | None = None) -> None:
        keys, widths = ["desired_goal"], {"subgoal": goal_size}
        if encoder is not None:
            keys = encoder.in_keys
            widths |= dict.fromkeys(("latent", "goal_latent"), encoder.latent_size)
        super().__init__(keys, widths)
        self.encoder = encoder

    def observe(self, inputs: Inputs, last: Values) -> Values:
        goal = inputs["desired_goal"]
        values = {"subgoal": (goal.float() if goal.is_floating_point() else goal).clone()}
        if self.encoder is not None:
            latent, _, goal_latent = self.encoder.encode_task(inputs).unbind(-2)
            values |= {"latent": latent, "goal_latent": goal_latent}
        return values
