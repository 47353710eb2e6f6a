"""What the actor sees: the axes of Table 1, as keys and the transforms that supply them."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torchrl.envs import ClipTransform, Transform

from mirage_tl.config import PolicyConfig
from mirage_tl.envs.robots import Robot
from mirage_tl.models.encoder import Encoder
from mirage_tl.transforms.body_frame import BodyFrame, Compass, body_state

PRIVILEGED_KEYS = ("true_body_state", "achieved_goal", "desired_goal")


def _frame(config: PolicyConfig) -> str:
    """A frame on the body would tell an actor with a latent state where that body is."""
    return config.frame if config.state == "raw" else "world"


def _aimed(config: PolicyConfig) -> bool:
    """Whether the point that the actor heads for is raw, so that a frame can express it."""
    return (config.goal if config.subgoal == "none" else config.subgoal) == "raw"


def actor_keys(config: PolicyConfig) -> tuple[str, ...]:
    frame, raw = _frame(config), config.state == "raw"
    shown = {
        "latent": not raw,
        "body_state": frame == "body",
        "observation": raw and frame != "body",
        "contact_forces": config.sees_contact_forces,
        "achieved_goal": raw and config.position,
        "bearing": frame == "compass" and _aimed(config),
        "subgoal": frame == "world" and config.subgoal == "raw",
        "subgoal_latent": config.subgoal == "latent",
        "desired_goal": config.goal == "raw",
        "goal_latent": config.goal == "latent",
    }
    return tuple(key for key, wanted in shown.items() if wanted)


def frame_transforms(config: PolicyConfig, robot: Robot) -> list[Transform]:
    """What follows the source of subgoals. It turns an action into commands within [-1, 1]."""
    if _frame(config) == "body":
        return [BodyFrame(robot, config.symmetry, _aimed(config))]
    compass = [Compass(robot.goal_size, robot.scale)] if "bearing" in actor_keys(config) else []
    return [*compass, ClipTransform(in_keys_inv=["action"], low=-1.0, high=1.0)]


class ReadOut(nn.Module):
    """The encoder's decoder, frozen, then the body's frame: latents in, a `body_state` out."""

    def __init__(self, encoder: Encoder, robot: Robot, symmetric: bool) -> None:
        super().__init__()
        self.decoder, self.standardise = deepcopy((encoder.decoder, encoder.standardise))
        self.requires_grad_(False).train()  # Lightning warns of parts in evaluation mode
        self.robot, self.symmetric = robot, symmetric

    def forward(self, latent: Tensor, subgoal_latent: Tensor) -> tuple[Tensor, Tensor]:
        """The decoded `body_state`, and its symmetry."""
        decoded = self.decoder(torch.stack([latent, subgoal_latent]))
        state, subgoal = self.standardise.undo(decoded)
        offset = (subgoal - state)[..., self.robot.observation_size :]
        return body_state(self.robot, state, offset, self.symmetric)


class ReadOutActor(nn.Module):
    """A network for the body's frame, made into one from latents to motor commands."""

    def __init__(self, readout: ReadOut, network: nn.Module) -> None:
        super().__init__()
        self.readout, self.network = readout, network

    def forward(self, latent: Tensor, subgoal_latent: Tensor, goal_latent: Tensor) -> Tensor:
        state, symmetry = self.readout(latent, subgoal_latent)  # the last subgoal is the goal
        return self.readout.robot.from_body_frame(self.network(state), symmetry)
