"""Writes stitch-style data for OGBench's medium maze, in OGBench's format. It is not OGBench's own.

Each episode has 200 steps and one goal, at most four cells away. The shipped `ogbench-giant` policy
walks there with noisy actions, along a route that is planned on the true maze.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torchrl.envs import TransformedEnv

import mirage_tl
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.runs.run import Run

STEPS, CELLS, NOISE = 200, 4, 0.2


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the .npz file")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)

    run = Run.open("ogbench-giant")
    run.config["env"]["maze"], run.config["planner"]["source"] = "ogbench-medium", "motion"
    agent = run.agent()
    maze = mirage_tl.make_env("ogbench-medium", options.episodes, backend="mujoco")
    cells, passages = map(torch.from_numpy, maze.maze.passages())
    cells = cells.float()
    apart = shortest_paths(passages, torch.ones(passages.shape[1]), len(cells))[0]

    env = TransformedEnv(maze, agent.make_transforms())
    state = env.reset()
    reach = apart[nearest(state["achieved_goal"], cells)]
    goals = cells[torch.multinomial(((reach > 0) & (reach <= CELLS)).float(), 1)[:, 0]]
    states, actions = [], []
    for _ in range(STEPS + 1):
        maze.goal = goals  # the environment would draw another on arrival
        states.append(torch.cat([state["achieved_goal"], state["observation"]], dim=-1))
        action = agent.actor(state)["action"]
        state["action"] = action + NOISE * torch.randn_like(action)
        actions.append(env.transform.inv(state.copy())["action"])
        state = env.step_mdp(env.step(state))
    np.savez(
        options.out,
        observations=torch.stack(states, dim=1).flatten(0, 1),
        actions=torch.stack(actions, dim=1).flatten(0, 1),
        terminals=np.tile(np.arange(STEPS + 1) == STEPS, options.episodes),
    )


if __name__ == "__main__":
    main()
