"""PPO's steps a second: beside Stable-Baselines3 on a CPU, and beside bare MuJoCo Warp on a GPU."""

import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.measure import batches_per_second, seconds, side_by_side
from benchmarks.stepping import Replay
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import Run

ROLLOUTS = {"cpu": 4, "cuda": 6}
EXACT_SHARES = {"exact": 1.0, "euler": 0.0}


def ours(settings, integrator, device):
    """With the planner and the reward, from the shipped policy, whose gait most of training has."""
    size, warm_up = settings.num_envs * settings.rollout_steps, 1 if device == "cpu" else 2
    changes = {"steps": size * (warm_up + ROLLOUTS[device]), "warm_start": False}
    changes |= {"exact_share": EXACT_SHARES[integrator], "muon_learning_rate": 1e-3}
    run = Run.open("umaze").final()
    run.device = torch.device(device)
    module = type(settings)(**settings.arguments | changes)
    module.initialise(task=run.get("task")).start_as(run.get("policy"))
    data = module.datamodule(run.get("task"), run.get("planner"), run.get("metric"))
    with TemporaryDirectory() as folder:
        return {
            "steps_per_second": size * batches_per_second(module, data, device, folder, warm_up)
        }


def stable_baselines(settings, processes, envs_each, threads):
    """The same networks, batches and epochs, in the reference environment with no planner."""
    from gymnasium.wrappers import FlattenObservation
    from stable_baselines3 import PPO as TheirPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    size, num_envs = settings.num_envs * settings.rollout_steps, processes * envs_each
    makers = [lambda: FlattenObservation(make_reference_env(MazeTask()))] * num_envs
    env = SubprocVecEnv(makers, "fork") if processes > 1 else DummyVecEnv(makers)
    network = {
        "net_arch": list(settings.hidden),
        "activation_fn": torch.nn.SiLU,
        "log_std_init": math.log(settings.noise),
    }
    updates = {
        "n_steps": size // num_envs,
        "batch_size": settings.batch_size,
        "n_epochs": settings.epochs,
    }
    learner = TheirPPO("MlpPolicy", env, policy_kwargs=network, device="cpu", **updates)
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return {"steps_per_second": size / seconds(partial(learner.learn, size))}
    finally:
        torch.set_num_threads(usual)
        env.close()


def training(device):
    settings = Run(Path(), load_config("umaze" if device == "cpu" else "gpu")).part("policy")
    if device == "cuda":
        for name in EXACT_SHARES:
            bare = Replay(settings.num_envs, 32, device, name).in_warp
            contenders = {"bare simulator": bare, "PPO": partial(ours, settings, name, device)}
            yield name, side_by_side(contenders, rounds=1)
        return
    cores = torch.get_num_threads()
    contenders = {f"PPO, {name}": partial(ours, settings, name, device) for name in EXACT_SHARES}
    for processes, envs_each in (1, 32), (4 * cores, 1), (16 * cores, 1):
        contenders[f"Stable-Baselines3, {processes} x {envs_each} environments"] = partial(
            stable_baselines, settings, processes, envs_each, cores if processes == 1 else 1
        )
    yield f"{settings.num_envs} environments", side_by_side(contenders)
