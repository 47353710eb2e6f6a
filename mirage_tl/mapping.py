"""The two stages that make a run's graph. End-to-end training repeats them as the encoder moves."""

from functools import partial

import torch
from torch_geometric.data import Data

from mirage_tl.data.trajectories import load_trajectories
from mirage_tl.graph.build import build_graph, cut, graph_from_tensors
from mirage_tl.graph.imagination import imagine_edges
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.runs import Run


def observed_graph(run: Run, device: torch.device) -> Data:
    config = run.config.graph
    trajectories = load_trajectories(run).to(device)
    encode = partial(Encoder.from_run(run).to(device).encode_trajectories, trajectories)
    state_latents = encode(masked=False)
    latents = state_latents if config.latents == "full" else encode(masked=True)
    return build_graph(trajectories, latents, state_latents, config)


def imagined_graph(run: Run, device: torch.device) -> Data:
    config, uses = run.config.imagination, run.config.uses
    graph = cut(graph_from_tensors(run.load("graph").tensors).to(device), config.cut_into)
    forward = ForwardModel.from_run(run).to(device) if uses("forward") else None
    inverse = InverseModel.from_run(run).to(device) if uses("inverse") else None
    return imagine_edges(graph, forward, inverse, config, run.config.graph)
