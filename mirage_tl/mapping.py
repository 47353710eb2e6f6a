"""The two stages that make a run's graph. End-to-end training repeats them as the encoder moves."""

from functools import partial

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.data.trajectories import load_trajectories
from mirage_tl.graph.bridges import Bridger
from mirage_tl.graph.build import bridge_numbers, build_graph, cut, graph_from_tensors
from mirage_tl.graph.imagination import imagine_edges, with_new_edges
from mirage_tl.graph.kmeans import nearest
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.strides import StrideModels
from mirage_tl.runs import Run


def observed_graph(run: Run, device: torch.device) -> Data:
    config = run.config.graph
    trajectories = load_trajectories(run).to(device)
    encode = partial(Encoder.from_run(run).to(device).encode_trajectories, trajectories)
    state_latents = encode(masked=False)
    latents = state_latents if config.latents == "full" else encode(masked=True)
    return build_graph(trajectories, latents, state_latents, config)


def imagined_graph(run: Run, device: torch.device) -> Data:
    config = run.config
    graph = graph_from_tensors(run.load("graph").tensors).to(device)
    graph = cut(graph, config.imagination.cut_into)
    unchecked = config.uses("inverse") and not config.builds_bridges
    baseline = config.builds_bridges and config.bridging.method != "checked"
    rolled_out = config.uses("forward") and not baseline  # a baseline's edges are all its own
    forward = ForwardModel.from_run(run).to(device) if rolled_out else None
    inverse = InverseModel.from_run(run).to(device) if unchecked else None
    graph = imagine_edges(graph, forward, inverse, config.imagination, config.graph)
    if config.builds_bridges:
        bridge = bridger(run, device)
        graph = bridge(bridge.without_doubtful(graph))
    if planted := config.bridging.planted:
        edges = nearest(graph.pos.new_tensor(planted).view(-1, 2, 2), graph.pos).T
        tempting = config.graph.model_copy(update={"exposure_cost": 0})
        graph = with_new_edges(graph, edges[:, edges[0] != edges[1]], 1.0, tempting)
        graph.bridge = bridge_numbers(graph)  # so that feedback watches it
    return graph


def bridger(run: Run, device: torch.device) -> Bridger:
    encoder, view = Encoder.from_run(run).to(device), run.view("bridges")

    def describe(positions: Tensor) -> dict[str, Tensor]:
        seen = positions if view is None else view.to(device)(positions)
        latents = encoder.encode_goals(seen)
        return {"x": latents, "state_x": latents, "key": seen}

    models, config = StrideModels.from_run(run).to(device), run.config
    return Bridger(models, describe, config.strides.length, config.bridging, config.graph)
