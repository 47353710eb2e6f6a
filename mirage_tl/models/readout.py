"""The read-out of section 6.1: an actor for raw states, given latents through a frozen decoder."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from mirage_tl.envs.robots import Robot
from mirage_tl.models.encoder import Encoder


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
        return self.robot.body_state(state, offset, self.symmetric)


class ReadOutActor(nn.Module):
    """A network for the body's frame, made into one from latents to motor commands."""

    def __init__(self, readout: ReadOut, network: nn.Module) -> None:
        super().__init__()
        self.readout, self.network = readout, network

    def forward(self, latent: Tensor, subgoal_latent: Tensor, goal_latent: Tensor) -> Tensor:
        state, symmetry = self.readout(latent, subgoal_latent)  # the last subgoal is the goal
        return self.readout.robot.from_body_frame(self.network(state), symmetry)
