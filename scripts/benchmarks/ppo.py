"""PPO's steps a second: beside Stable-Baselines3 on a CPU, and beside bare MuJoCo Warp on a GPU."""

import math
from functools import partial
from tempfile import TemporaryDirectory

import torch

from benchmarks.measure import batches_per_second, seconds, side_by_side
from benchmarks.stepping import Replay
from mirage_tl.config import EnvConfig
from mirage_tl.data.module import RunData
from mirage_tl.evaluation.stock import make_stock_env
from mirage_tl.models.ppo import PPO
from mirage_tl.presets import load_config

ROLLOUTS = {"cpu": 4, "cuda": 6}
EXACT_SHARES = {"exact": 1.0, "euler": 0.0}


def ours(config, integrator, device):
    """With the planner and the reward, from the shipped policy, whose gait most of training has."""
    size, warm_up = config.num_envs * config.rollout_steps, 1 if device == "cpu" else 2
    changes = {"steps": size * (warm_up + ROLLOUTS[device]), "warm_start": False}
    data = RunData("umaze")
    changes |= {"exact_share": EXACT_SHARES[integrator], "muon_learning_rate": 1e-3}
    module = PPO(config.model_copy(update=changes), data.sizes)
    module.load_state_dict(PPO.from_run("umaze").state_dict())
    with TemporaryDirectory() as folder:
        return {
            "steps_per_second": size * batches_per_second(module, data, device, folder, warm_up)
        }


def stable_baselines(config, processes, worlds_each, threads):
    """The same networks, batches and epochs, in the stock environment with no planner."""
    from gymnasium.wrappers import FlattenObservation
    from stable_baselines3 import PPO as TheirPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    size, worlds = config.num_envs * config.rollout_steps, processes * worlds_each
    makers = [lambda: FlattenObservation(make_stock_env(EnvConfig()))] * worlds
    env = SubprocVecEnv(makers, "fork") if processes > 1 else DummyVecEnv(makers)
    network = {
        "net_arch": config.hidden,
        "activation_fn": torch.nn.SiLU,
        "log_std_init": math.log(config.noise),
    }
    updates = {
        "n_steps": size // worlds,
        "batch_size": config.batch_size,
        "n_epochs": config.epochs,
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
    config = load_config("umaze" if device == "cpu" else "gpu").policy
    if device == "cuda":
        for name in EXACT_SHARES:
            bare = Replay(config.num_envs, 32, device, name).in_warp
            contenders = {"bare simulator": bare, "PPO": partial(ours, config, name, device)}
            yield name, side_by_side(contenders, rounds=1)
        return
    cores = torch.get_num_threads()
    contenders = {f"PPO, {name}": partial(ours, config, name, device) for name in EXACT_SHARES}
    for processes, worlds_each in (1, 32), (4 * cores, 1), (16 * cores, 1):
        contenders[f"Stable-Baselines3, {processes} x {worlds_each} worlds"] = partial(
            stable_baselines, config, processes, worlds_each, cores if processes == 1 else 1
        )
    yield f"{config.num_envs} worlds", side_by_side(contenders)
