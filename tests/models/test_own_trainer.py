"""Each module is an ordinary LightningModule, in a `Trainer` that no run has set up."""

import pytest
import torch
from lightning import LightningDataModule, Trainer, seed_everything
from torch.utils.data import DataLoader

from mirage_tl.data.modules import PairData
from mirage_tl.maze.multistep import MultiStepModel
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.base import trainable
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.l3p import L3P
from mirage_tl.models.learner import Extension
from mirage_tl.models.offline import OfflinePolicy
from mirage_tl.models.ppo import PPO, Explorer
from mirage_tl.runs.run import Run

ON_POLICY = {"steps": 96, "num_envs": 4, "rollout_steps": 8, "batch_size": 16}
EPISODES = {"steps": 96, "num_envs": 4, "episode_steps": 8, "batch_size": 16}
# Settings for three batches, and the inputs that each module's `datamodule` takes.
SUPERVISED = {
    Encoder: ({"steps": 3, "latent_size": 4}, ["trajectories"]),
    ForwardModel: ({"steps": 3, "members": 2}, ["trajectories", "encoder"]),
    InverseModel: ({"steps": 3, "horizon": 4}, ["graph", "trajectories", "encoder"]),
    MultiStepModel: ({"steps": 3, "members": 2}, ["trajectories", "graph"]),
    OfflinePolicy: ({"steps": 3}, ["trajectories", "robot"]),
}
MODULES = SUPERVISED | {
    Explorer: (ON_POLICY, ["task"]),
    PPO: (ON_POLICY, ["task", "planner"]),
    L3P: (EPISODES | {"landmarks": 4, "extras": 0, "mixture_batch": 8}, ["task"]),
}


def fitted(module, data):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet)
    trainer.fit(module, data)
    return trainer


def with_data(cls, run):
    settings, names = MODULES[cls]
    module, run = cls(hidden=[8], **settings), Run.open(run)
    return module, module.datamodule(**{name: run.get(name) for name in names})


@pytest.mark.parametrize("cls", MODULES)
def test_a_module_trains_with_a_users_optimiser_and_scheduler(tiny_run, cls):
    module, data = with_data(cls, tiny_run)
    before = []

    def configure_optimizers():
        before.extend(each.detach().clone() for each in trainable(module))
        optimiser = torch.optim.SGD(trainable(module), lr=0.008)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
        return [optimiser], [{"scheduler": halving, "interval": "step"}]

    module.configure_optimizers = configure_optimizers
    (optimiser,) = fitted(module, data).optimizers
    assert optimiser.param_groups[0]["lr"] == pytest.approx(0.001)
    assert not all(map(torch.equal, before, trainable(module), strict=True))


@pytest.mark.parametrize("cls", SUPERVISED)
def test_a_checkpoint_alone_gives_a_supervised_module_back(tiny_run, cls):
    module, data = with_data(cls, tiny_run)
    trainer = fitted(module, data)
    assert trainer.optimizers[0].param_groups[0]["lr"] < module.learning_rate / 2
    loaded = cls.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.artifact_tensors(), module.artifact_tensors())


def test_an_encoder_takes_any_data_module_or_a_plain_loader(wandering):
    samples = [each.to_dict() for each in PairData(wandering, 24).sampler(False, "cpu")()]

    class Own(LightningDataModule):
        trajectories = wandering

        def train_dataloader(self):
            return DataLoader(samples, batch_size=8)

    assert fitted(Encoder(), Own()).global_step == 3
    assert fitted(Encoder(), PairData(wandering, batches=3)).global_step == 3
    encoder = Encoder().initialise(trajectories=wandering)
    assert fitted(encoder, Own().train_dataloader()).global_step == 3
    with pytest.raises(ValueError, match="call its `initialise`"):
        fitted(Encoder(), Own().train_dataloader())


def test_a_policy_trains_with_no_planner():
    policy = PPO(**ON_POLICY)
    fitted(policy, policy.datamodule(MazeTask(robot="point", episode_steps=5)))
    assert policy.env_steps == 96


def test_a_resumed_module_does_not_draw_its_first_batches_again(wandering):
    drawn = []

    class Recording(Encoder):
        def losses(self, batch):
            drawn.extend([float(batch["state"].sum())] * self.training)
            return super().losses(batch)

    for steps, checkpoint in ((2, None), (4, "half.ckpt")):
        seed_everything(0)
        trainer = Trainer(max_steps=steps, logger=False, enable_checkpointing=False)
        trainer.fit(Recording(), PairData(wandering), ckpt_path=checkpoint)
        trainer.save_checkpoint("half.ckpt")
    assert len(set(drawn)) == 4


def test_a_checkpoint_holds_no_object_of_a_users():
    policy = PPO(**ON_POLICY, network=torch.nn.LazyLinear(4), extensions=[Extension()])
    trainer = fitted(policy, policy.datamodule(MazeTask(robot="point", episode_steps=5)))
    checkpoint = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert checkpoint["hyper_parameters"]["num_envs"] == 4
