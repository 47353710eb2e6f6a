"""What stands in the planner's place in the baselines that have none."""

from mirage_tl.models.encoder import Encoder
from mirage_tl.transforms.base import Inputs, Observer, Values


class Unplanned(Observer):
    """Adds the goal itself as the `subgoal` and, given an encoder, `latent` and `goal_latent`."""

    is_pure = True

    def __init__(self, goal_size: int, encoder: Encoder | None = None) -> None:
        widths = {"subgoal": goal_size}
        if encoder is not None:
            widths |= dict.fromkeys(("latent", "goal_latent"), encoder.config.latent_size)
        super().__init__(["observation", "achieved_goal", "desired_goal"], widths)
        self.encoder = encoder

    def observe(self, inputs: Inputs, last: Values) -> Values:
        values = {"subgoal": inputs["desired_goal"].float().clone()}
        if self.encoder is not None:
            latent, _, goal_latent = self.encoder.encode_task(inputs).unbind(-2)
            values |= {"latent": latent, "goal_latent": goal_latent}
        return values
