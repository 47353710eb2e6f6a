"""Makes Gymnasium-Robotics' arms and hands work on today's MuJoCo.

Its joint accessors test `numpy_integer in (enum, enum)`, which is always false from MuJoCo 3.14 on.
"""

from functools import partial
from typing import Any

import numpy as np


def _get(field: str, model: Any, data: Any, name: str) -> np.ndarray:
    return getattr(data.joint(name), field).copy()


def _set(field: str, model: Any, data: Any, name: str, value: Any) -> None:
    getattr(data.joint(name), field)[:] = value


def mend_joint_access() -> None:
    """Replaces those four accessors with MuJoCo's own named access, which does the same."""
    from gymnasium_robotics.utils import mujoco_utils

    for field in ("qpos", "qvel"):
        setattr(mujoco_utils, f"get_joint_{field}", partial(_get, field))
        setattr(mujoco_utils, f"set_joint_{field}", partial(_set, field))
