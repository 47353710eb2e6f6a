"""The lasting part of an observation, as a vector that events change."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

NO_EVENT = -1
TOLERANCE_SHARE = 0.12  # of the median distance that an event carries an object
_STILL = 0.02  # in steps of the hand: an object that moves less than this is at rest


class EventSpace(nn.Module):
    """Reads observations, by what `mirage_tl.events.discovery` found.

    A *state* is the place of each object, followed by the level of each switch.

    - The *hand* is the columns that objects follow while they move, in units of its typical step.
    - An *object* is a group of columns that follow it. Its *place* is where the hand holds it.
    - A *switch* is a column that rests on a few levels.

    Kind k of event carries object k to a target place. The later kinds only change switches.
    """

    passing: Tensor  # [n] columns that keep changing between events, such as an arm's
    passing_mean: Tensor
    passing_scale: Tensor
    hand_columns: Tensor  # [axes]
    hand_scale: Tensor
    place_columns: Tensor  # [objects, axes]: place = slope · column + offset
    place_slope: Tensor  # 0 on an axis that the object cannot move along
    place_offset: Tensor
    grip_columns: Tensor  # [objects, 4]: the cosine and sine of its angle θ, and of the hand's, ψ
    grip_turns: Tensor  # [objects, 2]: the hand holds it at a θ - b ψ = φ. Zeros, if at any angle.
    grip_phase: Tensor
    switch_columns: Tensor  # [switches]
    level_counts: Tensor
    level_columns: Tensor  # [n]: every column that tells a switch's level, as one-hot pairs do
    level_switch: Tensor  # [n]: the switch that each tells of
    level_values: Tensor  # [n, levels], padded with infinity
    tolerance: Tensor  # two places within this distance are the same
    family: Tensor  # [kinds]: objects that move along the same axes share one
    kind_counts: Tensor  # [kinds]: the events of each in the data
    approach_steps: Tensor  # [kinds]: the median from the last event's end until one begins
    event_steps: Tensor  # [kinds]: the median from then until it ends
    most_switched: Tensor  # the most switches that an event usually changes
    usual_places: Tensor  # [objects, n, axes]: where events most often leave each
    examples: Tensor  # [n, state]: some states from the data

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in EventSpace.__annotations__:
            if name in tensors:
                self.register_buffer(name, tensors[name], persistent=False)
        self.objects, self.axes = self.place_columns.shape
        self.switches, self.levels = len(self.switch_columns), self.level_values.shape[1]
        self.size = self.objects * self.axes + self.switches

    @property
    def kinds(self) -> int:
        return len(self.family)

    @cached_property
    def families(self) -> int:
        return int(self.family.max()) + 1

    def hand(self, observation: Tensor) -> Tensor:
        """[..., axes]"""
        return observation[..., self.hand_columns] * self.hand_scale

    def misalignment(self, observation: Tensor) -> Tensor:
        """[..., objects]: the angle between the hand and each one's grip, times its symmetry."""
        columns = observation[..., self.grip_columns]
        angles = torch.atan2(columns[..., 1::2], columns[..., ::2]) * self.grip_turns
        return angles[..., 0] - angles[..., 1] - self.grip_phase

    def encode(self, observation: Tensor) -> Tensor:
        """[..., state], from [..., observation] values."""
        places = observation[..., self.place_columns] * self.place_slope + self.place_offset
        values = self.level_values[: self.switches]
        levels = (observation[..., self.switch_columns, None] - values).abs().argmin(-1)
        return self.join(places, levels)

    def decode(self, state: Tensor, like: Tensor) -> Tensor:
        """[..., observation]: that of `like`, with this state's places and levels."""
        observation, moves = like.expand(*state.shape[:-1], -1).clone(), self.place_slope != 0
        columns = (self.places(state) - self.place_offset) / self.place_slope
        observation[..., self.place_columns[moves]] = columns[..., moves].to(like)
        rows = torch.arange(len(self.level_columns), device=state.device)
        values = self.level_values[rows, self.levels_of(state)[..., self.level_switch]]
        observation[..., self.level_columns] = values.to(like)
        return observation

    def join(self, places: Tensor, levels: Tensor) -> Tensor:
        return torch.cat([places.flatten(-2).float(), levels.float()], dim=-1)

    def places(self, state: Tensor) -> Tensor:
        """[..., objects, axes]"""
        return state[..., : self.objects * self.axes].unflatten(-1, (self.objects, self.axes))

    def levels_of(self, state: Tensor) -> Tensor:
        """[..., switches] indices"""
        return state[..., self.objects * self.axes :].long()

    def carried(self, kind: Tensor) -> Tensor:
        """[..., objects]: flags of the object that each kind of event carries, if it has one."""
        return kind[..., None] == torch.arange(self.objects, device=kind.device)

    def place_of(self, state: Tensor, kind: Tensor) -> Tensor:
        """[..., axes]: that of the object that each kind carries, or zeros."""
        return (self.places(state) * self.carried(kind)[..., None]).sum(-2)

    def misplaced(self, state: Tensor, other: Tensor) -> Tensor:
        """[..., objects]: whether each is in another place."""
        return (self.places(state) - self.places(other)).norm(dim=-1) > self.tolerance

    def switched(self, state: Tensor, other: Tensor) -> Tensor:
        """[..., switches]: whether each is at another level."""
        return self.levels_of(state) != self.levels_of(other)

    def differences(self, state: Tensor, other: Tensor) -> Tensor:
        """[...]: how many objects and switches differ."""
        return self.misplaced(state, other).sum(-1) + self.switched(state, other).sum(-1)

    def is_moving(self, state: Tensor, after: Tensor) -> Tensor:
        """[...]: whether anything changed over one step."""
        moves = (self.places(after) - self.places(state)).norm(dim=-1) > _STILL
        return moves.any(-1) | self.switched(state, after).any(-1)

    def features(self, state: Tensor) -> Tensor:
        """[..., features]: a state's values in about [-1, 1], for a network."""
        places = self.centred(self.places(state)).flatten(-2)
        return torch.cat([places, self.level_features(state)], dim=-1)

    def centred(self, place: Tensor) -> Tensor:
        """[..., axes] places, with a typical move as their unit and the usual ones about 0."""
        centre = self.usual_places.mean((0, 1))
        return (place - centre) / (self.tolerance / TOLERANCE_SHARE)

    def level_features(self, state: Tensor) -> Tensor:
        """[..., switches x (levels - 1)]: +1 for its level, else -1. The first has none."""
        later = torch.arange(1, self.levels, device=state.device)
        return ((self.levels_of(state)[..., None] == later).flatten(-2) * 2 - 1).float()

    def offset_features(self, offset: Tensor) -> Tensor:
        """[..., 3 x axes]: offsets between places, at a fine, a middle and a whole move's scale."""
        near = offset / self.tolerance
        return torch.cat([(2 * near).tanh(), (near / 2).tanh(), TOLERANCE_SHARE * near], dim=-1)
