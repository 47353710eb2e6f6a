import torch
from tensordict import TensorDict

from mirage_tl.transforms import LandmarkPlanner
from mirage_tl.transforms.landmarks import Search


class Line:
    """A line, where long legs cost a little more than their parts, but for one false short cut."""

    def steps_between(self, start, goal):
        distance = (goal - start)[..., 0].abs()
        return distance + 0.01 * distance**2

    def steps_to(self, observation, position, goal):
        steps = self.steps_between(position, goal)
        return torch.where((position == 0)[..., 0] & (goal == 40)[..., 0], 15.0, steps)

    def encode(self, goal):
        return 2 * goal


def planner(**settings):
    settings = {"cutoff": 12, "direct": 3, "temperature": 0.01} | settings
    return LandmarkPlanner(Line(), torch.tensor([[10.0], [20], [30]]), Search(**settings))


def state(*pairs):
    position, goal = torch.tensor(pairs).float().split(1, dim=-1)
    values = {"observation": position, "achieved_goal": position, "desired_goal": goal}
    return TensorDict(values, [len(pairs)])


def subgoals(plan, *pairs):
    return plan._call(state(*pairs))["subgoal"][:, 0].tolist()


def test_a_subgoal_is_held_for_its_steps_and_then_barred():
    plan = planner()
    # 10 is 5.25 steps away, so it is held for 7. With it barred, 20 is the nearest that is left.
    assert [subgoals(plan, (5, 40))[0] for _ in range(9)] == [10] * 7 + [20] * 2


def test_replanning_at_every_step_neither_holds_nor_bars():
    plan = planner(commit=False)
    assert [subgoals(plan, (x, 40))[0] for x in (5, 5, 15, 25, 35)] == [10, 10, 20, 30, 40]


def test_the_cut_off_refuses_a_false_short_cut():
    assert subgoals(planner(), (0, 40)) == [10]
    assert subgoals(planner(cutoff=None), (0, 40)) == [40]


def test_a_near_goal_is_aimed_at_without_commitment():
    plan = planner()
    assert [subgoals(plan, (x, 40))[0] for x in (38, 15)] == [40, 20]


def test_far_from_every_landmark_it_heads_for_the_nearest_and_soon_thinks_again():
    plan = planner()
    assert [subgoals(plan, (-50, 40))[0] for _ in range(14)] == [10] * 13 + [20]


def test_a_new_goal_or_a_reset_drops_only_that_environments_plan():
    plan = planner()
    assert subgoals(plan, (15, 40), (15, 40), (15, 40)) == [20, 20, 20]
    assert subgoals(plan, (15, 0), (25, 40), (25, 40)) == [10, 20, 20]
    mask = TensorDict({"_reset": torch.tensor([[False], [True], [False]])}, [3])
    fresh = plan._reset(mask, state((15, 0), (25, 40), (25, 40)))
    assert fresh["subgoal"][:, 0].tolist() == [10, 30, 20]
    assert torch.equal(fresh["subgoal_latent"], 2 * fresh["subgoal"])


def test_one_environment_needs_no_batch():
    assert planner()(state((15, 40))[0])["subgoal"].tolist() == [20]
