from functools import cache

import pytest
import torch
from tensordict import TensorDict

from mirage_tl import load_graph
from mirage_tl.graph.edits import keep_nodes, with_imagined
from mirage_tl.graph.kmeans import nearest
from mirage_tl.runs.run import Run
from mirage_tl.transforms import Planner
from mirage_tl.transforms.monitor import StallTest
from mirage_tl.transforms.rules import Rule, Threshold

TOP, BOTTOM = [-4.0, 4.0], [-4.0, -4.0]


@pytest.fixture(scope="module")
def planted():
    """The shipped graph, whose last two edges pass through the wall."""
    graph = load_graph("umaze")
    ends = nearest(torch.tensor([[-4.0, 3], [-4, -3]]), graph.pos)
    return with_imagined(graph, torch.stack([ends, ends.flip(0)]), torch.full((2,), 6.0))


@cache
def encoder():
    return Run.open("umaze").get("encoder")


def monitored(graph, fallen=False, rule=None):
    stall = StallTest(10, lambda observation: torch.full_like(observation[..., :1], fallen).bool())
    return Planner(encoder(), graph, rule=rule, stall=stall)


@pytest.fixture
def walk(slide):
    def walk(planner, starts, goals, steps):
        """[steps, environments, 2]: the paths of points that head straight for their subgoals."""
        position, goal, path = torch.as_tensor(starts), torch.tensor(goals), []
        for _ in range(steps):
            state = {"achieved_goal": position, "desired_goal": goal}
            state = TensorDict(state | {"observation": torch.zeros(len(goal), 27)}, [len(goal)])
            position = slide(
                position, (planner._call(state)["subgoal"] - position).renorm(2, 0, 0.4)
            )
            path.append(position)
        return torch.stack(path)

    return walk


@pytest.mark.parametrize("rule", [Rule, Threshold])
def test_a_stalled_environment_drops_the_subgoal_and_goes_round(planted, walk, rule):
    planner = monitored(planted, rule=rule())
    assert walk(planner, [TOP], [BOTTOM], 90)[-1, 0].tolist() == pytest.approx(BOTTOM)
    attempts, successes = planner.monitor.counts()
    assert (attempts - successes).nonzero().tolist() == [[planted.num_edges - 2]]
    assert attempts.max() == 1
    assert 10 < successes.sum() < 50


def test_one_environment_with_no_batch_stalls_and_replans_as_a_batch_of_one(planted):
    state = TensorDict(achieved_goal=torch.tensor([-4, 2.6]), desired_goal=torch.tensor(BOTTOM))
    state["observation"], alone, batched = torch.zeros(27), monitored(planted), monitored(planted)
    aims = [alone._call(state.copy())["subgoal"] for _ in range(13)]
    assert aims[0][1] < 0 < aims[-1][1]
    assert all(torch.equal(aim, batched._call(state[None])["subgoal"][0]) for aim in aims)


def test_without_a_monitor_it_stays_at_the_wall(planted, walk):
    planner = Planner(encoder(), planted)
    assert walk(planner, [TOP], [BOTTOM], 40)[:, 0, 1].min() > 2


def test_a_fallen_robot_blames_no_edge(planted, walk):
    planner = monitored(planted, fallen=True)
    walk(planner, [TOP], [BOTTOM], 30)
    assert not planner.monitor.counts()[0].any()


def test_a_environment_remembers_until_its_episode_ends_and_teaches_no_other(planted, walk):
    planner = monitored(planted)
    walk(planner, [TOP, TOP], [BOTTOM, TOP], 20)
    new_goals = [[-3.9, -4.0]] * 2
    learned, other = walk(planner, [TOP, TOP], new_goals, 8).unbind(1)
    assert learned[-1, 0] > -2
    assert torch.equal(other, walk(monitored(planted), [TOP], new_goals[:1], 8)[:, 0])

    state = TensorDict(achieved_goal=torch.tensor([TOP, TOP]), batch_size=[2])
    state.update({"desired_goal": torch.tensor(new_goals), "observation": torch.zeros(2, 27)})
    planner._reset(TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2]), state)
    assert torch.equal(walk(planner, [TOP, TOP], new_goals, 8)[:, 0], other)


def test_a_long_edge_that_is_real_counts_as_walked(walk):
    graph = load_graph("umaze")
    graph = keep_nodes(graph, (graph.pos[:, 1] > 2) & (graph.pos[:, 0].abs() > 3))
    ends = nearest(torch.tensor([[-3.0, 4], [3, 4]]), graph.pos)
    planner = monitored(with_imagined(graph, ends[:, None], torch.tensor([6.0])))
    walk(planner, [TOP], [[4.0, 4.0]], 25)
    assert [int(each[-1]) for each in planner.monitor.counts()] == [1, 1]


def test_a_clone_has_a_monitor_and_a_memory_of_its_own(planted, walk):
    planner = monitored(planted)
    clone = planner.clone()
    path = walk(clone, [TOP], [BOTTOM], 30)
    assert clone.monitor.counts()[0].any()
    assert not planner.monitor.counts()[0].any()
    assert torch.equal(walk(planner, [TOP], [BOTTOM], 30), path)
