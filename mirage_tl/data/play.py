"""OGBench's protocol for its play datasets: an oracle handles one random object after another.

The oracles read the simulator's privileged state. A learner sees only what they recorded.
"""

from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np
from lightning.pytorch.utilities.seed import isolate_rng

from mirage_tl.envs.benchmark import make_benchmark_env
from mirage_tl.errors import InputError, suggestion

# For each task: the published episodes, and the range of an episode's chance to stack a cube.
_TASKS = {
    "cube-single": (1000, (0.0, 0.0)),
    "cube-double": (1000, (0.0, 0.25)),
    "cube-triple": (3000, (0.05, 0.35)),
    "cube-quadruple": (5000, (0.1, 0.5)),
    "scene": (1000, (0.5, 0.5)),
    "puzzle-3x3": (1000, (0.5, 0.5)),
    "puzzle-4x4": (1000, (0.5, 0.5)),
    "puzzle-4x5": (3000, (0.5, 0.5)),
    "puzzle-4x6": (5000, (0.5, 0.5)),
}
_SCENE_CUBE = slice(14, 17)  # of qpos


class PlayProtocol(NamedTuple):
    """How one dataset is collected."""

    env: str
    episodes: int
    stacking: tuple[float, float]
    rows: int = 1001

    @classmethod
    def named(cls, name: str) -> Self:
        known = {f"{task}-play": cls(f"{task}-v0", *facts) for task, facts in _TASKS.items()}
        if name not in known:
            raise InputError(
                f"{name} is none of OGBench's play datasets: {suggestion(name, known)}"
            )
        return known[name]


class Player:
    """One environment and its oracles."""

    def __init__(self, protocol: PlayProtocol) -> None:
        options = {"terminate_at_goal": False, "mode": "data_collection"}
        self.protocol = protocol
        self.env: Any = make_benchmark_env(protocol.env, **options).unwrapped
        self.oracles = {kind: self._oracle(kind) for kind in ("cube", "button", "drawer", "window")}
        # A step would work out the same facts three times, which is a quarter of its cost.
        facts = self.env.compute_ob_info
        self._facts_at = lru_cache(1)(lambda time: facts())

    def _oracle(self, kind: str) -> Any:
        module = import_module(f"ogbench.manipspace.oracles.plan.{kind}_plan")
        is_poking = kind == "button" and self.protocol.env.startswith("puzzle")
        options = {"gripper_always_closed": True} if is_poking else {}
        return getattr(module, f"{kind.title()}PlanOracle")(env=self.env, **options)

    def episodes(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The arrays of an OGBench file, for `count` episodes."""
        kept: list[dict[str, np.ndarray]] = []
        with isolate_rng(include_cuda=False):  # the oracles draw from NumPy's global generator
            while len(kept) < count:
                episode = self._episode(rng)
                if self.protocol.env != "scene-v0" or _cube_stays_in_view(episode["qpos"]):
                    kept.append(episode)
        return {key: np.concatenate([each[key] for each in kept]) for key in kept[0]}

    def _episode(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        env, (own_seed, global_seed) = self.env, rng.integers(2**32, size=2).tolist()
        stacking, rows = rng.uniform(*self.protocol.stacking), []
        np.random.seed(global_seed)
        vars(env).pop("compute_ob_info", None)
        seen, info = env.reset(seed=own_seed)
        env.compute_ob_info = lambda: self._facts_at(env.data.time)
        self._facts_at.cache_clear()
        oracle = self._begin(seen, info)
        for _ in range(self.protocol.rows):
            action = oracle.select_action(seen, info).clip(-1, 1)
            row = {"observations": seen, "actions": action}
            rows.append(row | {k: info[k] for k in ("qpos", "qvel", "button_states") if k in info})
            seen, *_, info = env.step(action)
            if oracle.done:
                self._facts_at.cache_clear()
                oracle = self._begin(*env.set_new_target(p_stack=stacking))
        arrays = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        arrays = {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in arrays.items()}
        return arrays | {"terminals": np.arange(len(rows)) == len(rows) - 1}

    def _begin(self, seen: np.ndarray, info: dict[str, Any]) -> Any:
        oracle = self.oracles[info["privileged/target_task"]]
        oracle.reset(seen, info)
        return oracle


def _cube_stays_in_view(qpos: np.ndarray) -> bool:
    """OGBench keeps a scene's episode only if its cube is always in view, or else in the drawer."""
    _, side, height = qpos[:, _SCENE_CUBE].T
    is_in_drawer = (height >= 0.06) & (height <= 0.08)
    return bool(((side < 0.29) & ((side > -0.3) | is_in_drawer)).all())
