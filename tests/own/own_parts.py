"""Parts as a user would write them. Tests copy this file to a folder of their own."""

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from mirage_tl.data.modules import PairData
from mirage_tl.envs.gymnasium_env import GymnasiumTask
from mirage_tl.envs.task import Task
from mirage_tl.models.encoder import BaseEncoder
from mirage_tl.models.learner import Extension
from mirage_tl.models.policy import Policy
from mirage_tl.parts.base import Stage

SPEED, RADIUS = 0.1, 0.2


class WideEnv(EnvBase):
    """Points in a square. A state and a goal are each 30 mixtures of the two coordinates."""

    mixing = torch.randn(2, 30, generator=torch.Generator().manual_seed(0)) / 30**0.5

    def __init__(self, num_envs, episode_steps, seed):
        super().__init__(batch_size=[num_envs])
        wide, flag = Unbounded((num_envs, 30)), Categorical(2, (num_envs, 1), dtype=torch.bool)
        self.observation_spec = Composite(observation=wide, desired_goal=wide, shape=[num_envs])
        self.action_spec = Bounded(-1, 1, (num_envs, 2))
        self.full_done_spec = Composite(done=flag, terminated=flag, shape=[num_envs])
        self.ends, self.age = torch.zeros(2, num_envs, 2), torch.zeros(num_envs, 1)
        self.limit = episode_steps
        self._set_seed(seed)

    def _set_seed(self, seed):
        self.random = None if seed is None else torch.Generator().manual_seed(seed)

    def _seen(self, **more):
        state, goal = self.ends @ self.mixing
        return TensorDict({"observation": state, "desired_goal": goal, **more}, self.batch_size)

    def _reset(self, request):
        due = request["_reset"] if request is not None and "_reset" in request else self.age >= 0
        fresh = 2 * torch.rand(self.ends.shape, generator=self.random) - 1
        self.ends, self.age = torch.where(due, fresh, self.ends), self.age * ~due
        return self._seen()

    def _step(self, state):
        self.ends[0] = (self.ends[0] + SPEED * state["action"]).clamp(-1, 1)
        self.age += 1
        reached = (self.ends[0] - self.ends[1]).norm(dim=-1, keepdim=True) < RADIUS
        done = reached | (self.age >= self.limit)
        return self._seen(reward=reached.float(), done=done, terminated=reached)


class WideTask(Task):
    episode_steps = 40

    def make_env(self, num_envs, seed):
        return WideEnv(num_envs, self.episode_steps, seed)


class Dot(gymnasium.Env):
    """A bright pixel in a 6 x 6 colour image, which must get to where the goal's image has it."""

    image = Box(0, 255, (6, 6, 3), np.uint8)
    observation_space = Dict(observation=image, desired_goal=image)
    action_space = Box(-1, 1, (2,))

    def _seen(self):
        images = np.zeros((2, 6, 6, 3), np.uint8)
        images[[0, 1], *self.ends.round().astype(int).T] = 255
        return {"observation": images[0], "desired_goal": images[1]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ends = self.np_random.uniform(0, 5, (2, 2))
        return self._seen(), {}

    def step(self, action):
        self.ends[0] = np.clip(self.ends[0] + action, 0, 5)
        seen = self._seen()
        success = (seen["observation"] == seen["desired_goal"]).all()
        return seen, float(success), False, False, {"success": success}


class DotTask(GymnasiumTask):
    episode_steps = 20

    def make_gymnasium(self):
        return Dot()


class Convolution(nn.Module):
    def __init__(self, channels: int = 4):
        super().__init__()
        self.channels, self.layer = channels, nn.Conv2d(3, channels, 3)

    def forward(self, images):
        return self.layer(images.permute(0, 3, 1, 2)).relu().flatten(1)


class Layer(nn.Module):
    def __init__(self, width: int = 8):
        super().__init__()
        self.width, self.layer = width, nn.LazyLinear(width)

    def forward(self, inputs):
        return self.layer(inputs).tanh()


class Projection(BaseEncoder):
    """A whole module, with an ordinary constructor: a linear map that keeps distances."""

    def __init__(self, stretch: float = 1.0, **settings):
        super().__init__(**settings)
        self.stretch = stretch

    def build(self, specs):
        self.matrix = nn.Linear(specs.state[0], self.latent_size)

    def encode(self, state):
        return self.matrix(state)

    def losses(self, batch):
        states = batch["state"], batch["state"].roll(1, 0)
        apart = F.pairwise_distance(*map(self.encode, states))
        return {"loss": F.mse_loss(apart, self.stretch * F.pairwise_distance(*states))}


class Cloning(Policy):
    """Takes the action that led from a state to a later one, with the subgoal as the later one."""

    window: int = 2

    def build(self, specs):
        self.flat = len(specs.observation)
        self.layer = nn.Linear(int(np.prod(specs.observation)), specs.action, bias=False)

    def forward(self, observation, subgoal):
        return self.layer((subgoal.float() - observation.float()).flatten(-self.flat)).tanh()

    def actor(self):
        return TensorDictModule(self.forward, ["observation", "subgoal"], ["action"])

    def datamodule(self, trajectories):
        return PairData(trajectories, self.batch_size, self.window, batches=self.steps)

    def losses(self, batch):
        return {"loss": F.mse_loss(self(batch["state"], batch["later_state"]), batch["action"])}


class Pull(Extension):
    """Pulls the mean action towards a constant."""

    towards: float = 0.0

    def losses(self, policy, steps):
        return {"loss_pull": 100 * (steps["loc"] - self.towards).square().mean()}


class Degrees(Stage):
    """Counts each node's edges."""

    times: int = 1

    def build(self, graph):
        return {"degree": self.times * graph.edge_index[0].bincount(minlength=graph.num_nodes)}
