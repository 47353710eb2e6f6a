"""What end-to-end training moves besides the policy: the encoder, world models and graph."""

from typing import cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.mapping import imagined_graph, observed_graph
from mirage_tl.models.base import Sampler, StageModule
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.runs import Run


class Representation(nn.ModuleDict):
    """Trainable copies of a run's encoder and world models.

    `run` is the run as it would be with these weights, as of the last `refresh`. Between refreshes
    the graph stands still, and the world models learn from the latents of that moment.
    """

    def __init__(self, run: Run) -> None:
        models: tuple[type[StageModule], ...] = (Encoder, ForwardModel, InverseModel)
        types = [each for each in models if each is Encoder or run.config.uses(each.stage)]
        # A module cannot have a child that is named `forward`, hence the prefix.
        super().__init__({f"own_{each.stage}": each.from_run(run) for each in types})
        self.requires_grad_(True).train()
        self._original = run
        self._samplers: list[tuple[StageModule, Sampler]] = []
        self.run: Run | None = None

    @property
    def _stages(self) -> list[StageModule]:
        return cast(list[StageModule], list(self.values()))

    @property
    def encoder(self) -> Encoder:
        return cast(Encoder, self["own_encoder"])

    def refresh(self) -> Run:
        device = next(self.parameters()).device
        run = self._original
        for module in self._stages:
            weights = {name: value.clone() for name, value in module.state_dict().items()}
            run = run.with_tensors(module.stage, weights)
        if run.config.planner.uses_graph:
            # One seed, so that every rank builds the same graph.
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(run.seed_for("graph"))
                run = run.with_tensors("graph", observed_graph(run, device).to_dict())
                run = run.with_tensors("imagination", imagined_graph(run, device).to_dict())
        self.run, self._samplers = run, []
        return run

    def encode(self, steps: TensorDict) -> TensorDict:
        """The steps with their latents computed again, so that gradients reach the encoder."""
        latent, _, goal_latent = self.encoder.encode_task(steps).unbind(-2)
        return steps.update({"latent": latent, "goal_latent": goal_latent})

    def own_loss(self) -> Tensor:
        """The sum of the losses that these modules were first trained on, for a fresh batch."""
        assert self.run is not None
        if not self._samplers:
            self._samplers = [(each, each.sampler(self.run, False)) for each in self._stages]
        return torch.stack([each.losses(draw())["loss"] for each, draw in self._samplers]).sum()
