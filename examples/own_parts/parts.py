"""An encoder with another loss, a policy network and a robot, which run.yaml names."""

import mujoco
import torch
import torch.nn.functional as F
from torch import nn

from mirage_tl.envs.robots import Robot
from mirage_tl.models.encoder import BaseEncoder


class TripletEncoder(BaseEncoder):
    """A state lies nearer to a later one of its episode than to a stranger, by a margin."""

    margin: float = 1.0
    """In latent space."""

    def losses(self, batch):
        position = batch["state"][:, -self.specs.goal[0] :]
        anchor, later = self.encode(batch["state"]), self.encode(batch["later_state"])
        triplet = F.triplet_margin_loss(anchor, later, later.roll(1, 0), self.margin)
        # A goal is a position alone, and must lie where the states at that position do.
        alignment = F.mse_loss(self.encode_goal(position), anchor)
        return {"loss": triplet + alignment, "triplet": triplet, "alignment": alignment}


class ResidualNetwork(nn.Module):
    """From a policy's inputs to features. The policy adds the last, linear layer."""

    def __init__(self, width: int = 64, blocks: int = 2):
        super().__init__()
        self.width, self.blocks = width, blocks
        self.first = nn.LazyLinear(width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))

    def forward(self, inputs):
        features = self.first(inputs)
        for layer in self.layers:
            features = features + layer(F.silu(features))
        return features


class Puck(Robot):
    """A ball that two motors push along the floor. It sees only its velocity."""

    frame_skip = 5
    cell_size = 2.0
    force: float = 20.0
    """The motors' gear."""

    def model(self):
        return mujoco.MjSpec.from_string(f"""
            <mujoco>
              <option timestep="0.01"/>
              <worldbody>
                <geom type="plane" size="40 40 0.1" contype="0" conaffinity="0"/>
                <body pos="0 0 0.3">
                  <joint name="x" type="slide" axis="1 0 0" damping="5"/>
                  <joint name="y" type="slide" axis="0 1 0" damping="5"/>
                  <geom type="sphere" size="0.25" mass="1"/>
                </body>
              </worldbody>
              <actuator>
                <motor joint="x" gear="{self.force}" ctrlrange="-1 1"/>
                <motor joint="y" gear="{self.force}" ctrlrange="-1 1"/>
              </actuator>
            </mujoco>""")

    def observe(self, qpos, qvel):
        return torch.tanh(qvel / 4)
