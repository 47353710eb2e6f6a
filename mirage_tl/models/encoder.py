"""The masked encoder, which puts states and goals on one unit sphere (section 3.2)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.blocks import in_blocks
from mirage_tl.config import EncoderConfig
from mirage_tl.data.trajectories import WindowSampler, goal_space, load_trajectories, split
from mirage_tl.models.base import Sampler, StageModule
from mirage_tl.models.networks import Normaliser, Waves, mlp
from mirage_tl.runs import Run

_CHUNK = 16_384  # rows encoded at once
_ROWS_AT_ONCE = 2**19  # whose moments are summed, in double precision
_PROBE_ROWS = 4096


def info_nce(anchors: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """Eq. 2: each row must pick its own pair out of the batch, in both directions."""
    logits = (anchors / temperature) @ positives.T
    by_row, by_column = (logits.log_softmax(dim).diagonal().mean() for dim in (1, 0))
    return -(by_row + by_column) / 2


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(-1).mean()


def linear_probe(x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor) -> Tensor:
    """R² of each column of `held_y`, from a ridge regression of `y` on `x`."""
    x, held_x = (F.pad(values.double(), (0, 1), value=1.0) for values in (x, held_x))
    ridge = 1e-6 * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Latents that are NaN give NaN. On a GPU, `solve` would raise before the weights are checked.
    weights = torch.linalg.solve_ex(x.T @ x + ridge, x.T @ y.double()).result
    error = (held_x @ weights - held_y).square().mean(0)
    return (1 - error / held_y.var(0, correction=0).clamp(min=1e-12)).float()


def states_of(trajectories: TensorDict) -> Tensor:
    return torch.cat([trajectories["observation"], goal_space(trajectories)], dim=-1)


class Encoder(StageModule):
    """z = φ(p, xy, m), where m = 1 hides the proprioception p. A state is (p, xy), concatenated."""

    stage = "encoder"
    config_type = EncoderConfig
    config: EncoderConfig

    def __init__(self, config: EncoderConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        config, action = self.config, sizes["action"]
        state, latent = sizes["observation"] + sizes["goal"], config.latent_size
        # No limit: clipping would give all positions beyond it one latent.
        self.standardise = Normaliser(state, limit=torch.inf)
        self.trunk = mlp(state + 1 + config.waves, config.hidden, latent)
        self.forward_head = mlp(latent + action, config.head_hidden, latent)
        self.inverse_head = mlp(2 * latent, config.head_hidden, action)
        self.decoder = mlp(latent, config.decoder_hidden, state)
        self.waves = Waves(sizes["goal"], config.waves, config.wavelength) if config.waves else None

    def forward(self, state: Tensor, masked: Tensor) -> Tensor:
        """Latents of [..., state] values. `masked` is boolean, and broadcasts to [..., 1]."""
        proprioception, position = self.standardise(state).split(
            (self.sizes["observation"], self.sizes["goal"]), dim=-1
        )
        flag = masked.expand(*state.shape[:-1], 1)
        inputs = [proprioception.masked_fill(flag, 0), position, flag]
        if self.waves is not None:
            inputs.append(self.waves(state[..., self.sizes["observation"] :]))
        return F.normalize(self.trunk(torch.cat(inputs, dim=-1)), dim=-1)

    def encode_task(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[..., 3, latent]: the state, its position alone and the goal, in one pass."""
        size = self.sizes["observation"]
        observation, position = inputs["observation"][..., :size], inputs["achieved_goal"]
        state = torch.cat([observation, position], dim=-1).float()
        goal = F.pad(inputs["desired_goal"].float(), (size, 0))
        masked = torch.arange(3, device=state.device)[:, None] > 0
        return self(torch.stack([state, state, goal], dim=-2), masked)

    def encode_goals(self, goals: Tensor) -> Tensor:
        hidden = torch.ones((), dtype=torch.bool, device=goals.device)
        return self(F.pad(goals, (self.sizes["observation"], 0)), hidden)

    def decode(self, latent: Tensor) -> Tensor:
        return self.standardise.undo(self.decoder(latent))

    @torch.no_grad()
    def encode_trajectories(self, trajectories: TensorDict, masked: bool) -> Tensor:
        """[rows, latent], in bounded memory."""
        flag = torch.tensor(masked, device=trajectories["action"].device)
        return in_blocks(lambda rows: self(states_of(rows), flag), trajectories, _CHUNK)

    def prepare(self, run: Run) -> None:
        device = self.trainer.strategy.root_device
        for rows in split(load_trajectories(run), validation=False).split(_ROWS_AT_ONCE):
            self.standardise.to(device).update(states_of(rows).to(device))

    def sampler(self, run: Run, validation: bool) -> Sampler:
        trajectories = load_trajectories(run).to(self.device)
        data = split(trajectories, validation)
        states, actions = states_of(data), data["action"]
        windows = WindowSampler(data["episode"], length=1)
        if validation:  # the probe is fitted on training episodes, and scored on held-out ones
            parts = split(trajectories, validation=False), data
            self._probe_states = [
                states_of(rows[:: 1 + len(rows) // _PROBE_ROWS]) for rows in parts
            ]

        def draw() -> TensorDict:
            rows = windows.starts(self.config.batch_size)
            batch = {
                "state": states[rows],
                "action": actions[rows],
                "next_state": states[rows + 1],
                "positive": states[rows + windows.offsets(rows, self.config.window)],
                "masked": torch.rand(len(rows), 2, device=rows.device)
                < self.config.mask_probability,
            }
            return TensorDict(batch, [len(rows)])

        return draw

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        config, state, action = self.config, batch["state"], batch["action"]
        mask_anchor, mask_positive = batch["masked"].split(1, dim=-1)
        hidden = torch.ones_like(mask_anchor)
        z, z_goal, z_next, z_positive = self(  # one pass over all four
            torch.stack([state, state, batch["next_state"], batch["positive"]]),
            torch.stack([~hidden, hidden, ~hidden, mask_positive]),
        )
        z_anchor = torch.where(mask_anchor, z_goal, z)
        predicted_next = self.forward_head(torch.cat([z, action], dim=-1))
        predicted_action = self.inverse_head(torch.cat([z, z_next], dim=-1))
        decoded, truth = self.decoder(z), self.standardise(state)
        terms = {
            "contrastive": info_nce(z_anchor, z_positive, config.temperature),
            # Eq. 3
            "forward": squared_distance(predicted_next, z_next.detach()),
            "inverse": squared_distance(predicted_action, action),
            "reconstruction": squared_distance(decoded, truth),
            "alignment": squared_distance(z, z_goal),
        }
        if config.position_weight:
            both, size = torch.stack([decoded, self.decoder(z_goal)]), self.sizes["observation"]
            terms["position"] = squared_distance(both[..., size:], truth[..., size:])
        weighted = [getattr(config, f"{name}_weight") * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

    def on_validation_epoch_end(self) -> None:
        self._log_probe("val")

    def on_test_epoch_end(self) -> None:
        self._log_probe("test")

    def _log_probe(self, prefix: str) -> None:
        seen, held = self._probe_states
        shown = torch.tensor(False, device=self.device)
        r2 = linear_probe(self(seen, shown), seen, self(held, shown), held)
        proprioception, position = r2.split((self.sizes["observation"], self.sizes["goal"]))
        self.log(f"{prefix}/probe_r2_proprioception", proprioception.mean(), sync_dist=True)
        self.log(f"{prefix}/probe_r2_position", position.mean(), sync_dist=True, prog_bar=True)
