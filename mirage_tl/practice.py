"""The feedback stage: the trained policy walks the graph, which learns what can be walked."""

from functools import partial
from itertools import islice

import torch
from torch_geometric.data import Data
from tqdm import trange

from mirage_tl import ranks
from mirage_tl.data.rollouts import transitions
from mirage_tl.graph.bridges import count_bridges
from mirage_tl.graph.feedback import revised
from mirage_tl.mapping import bridger
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import Run
from mirage_tl.transforms import Planner


def practise(run: Run, device: torch.device, progress: bool = True) -> Data:
    """The revised graph. Where a bridge fails, another is laid, unless no round is left to test it.

    The episodes are training episodes: on Euler steps, and ended by a fall.
    """
    config, run = run.config, run.refreshed()
    policy, graph = PPO.from_run(run).to(device), run.graph().to(device)
    if ranks.number():  # its own worlds
        torch.manual_seed(run.seed_for("feedback", ranks.number()))
    env = policy.make_env(run, config.feedback.num_envs)
    env.base_env.set_integrator("exact" if config.policy.exact_share == 1 else "euler")
    stream, rounds = transitions(env, policy.deterministic_actor()), config.feedback.rounds
    for number in trange(rounds, desc="feedback", unit="round", disable=not progress):
        planner = env.transform[0] = policy.planner(run, graph).to(device)
        for _ in islice(stream, config.feedback.steps):
            pass
        assert isinstance(planner, Planner)
        assert planner.watch is not None
        before = count_bridges(graph)
        attempts, successes = map(ranks.summed, planner.watch.counts())
        graph = revised(graph, attempts, successes, config.graph)
        if (
            config.builds_bridges
            and number < rounds - 1
            and (lost := before - count_bridges(graph))
        ):
            graph = ranks.on_first(partial(_rebridged, run, graph, lost)).to(device)
    return graph


def _rebridged(run: Run, graph: Data, budget: int) -> Data:
    return bridger(run, graph.pos.device)(graph, budget=budget).cpu()
