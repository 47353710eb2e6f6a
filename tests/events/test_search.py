from functools import cache

import numpy as np
import pytest
import torch
from lightning import Trainer

import mirage_tl
from mirage_tl.events.discovery import EventDiscovery
from mirage_tl.events.forward import EventForwardModel
from mirage_tl.events.graph import EventGraph, ObservedSearch
from mirage_tl.events.inverse import EventInverseModel
from mirage_tl.events.planner import EventPlanner
from mirage_tl.events.search import ImaginedSearch

OFF, ON = np.zeros(6, int), np.ones(6, int)


@pytest.fixture(scope="module")
def learned(panels):
    @cache
    def with_rule(rule):
        torch.manual_seed(0)
        world = panels(rule)
        data = mirage_tl.load_dataset(world.data, position=())
        events = EventDiscovery().build(data)
        steps = 150 if rule == "toggle" else 400
        world.models = (
            EventForwardModel(steps=steps, learning_rate=0.02),
            EventInverseModel(steps=5),
        )
        for model in world.models:
            model.initialise(trajectories=data, events=events)
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0}
            Trainer("cpu", max_epochs=1, **quiet).fit(model, model.datamodule(data, events))
            model.eval()
        hands = data["observation"][events["end"]][:, np.argsort(world.panel.order)[:2]].round()
        world.button = {
            int(k): int(x + 3 * y) for k, (x, y) in zip(events["kind"], hands, strict=True)
        }
        world.graph = EventGraph().build(data, events)
        world.seen = lambda lights: torch.from_numpy(world.panel.reset(lights))
        world.state = lambda lights: world.models[0].space.encode(world.seen(lights))
        return world

    return with_rule


def pressed(world, lights, kinds):
    for kind in kinds.tolist():
        lights = world.panel.rule(lights, world.button[kind])
    return lights


@pytest.mark.parametrize(
    ("rule", "free"), [("toggle", 6), ("three_colours", 6), ("locked", 4), ("contagious", 1)]
)
def test_plans_are_as_short_as_a_search_under_the_true_rule(learned, rule, free):
    world = learned(rule)
    search = ImaginedSearch(*world.models, nodes=2000, proposals=1)
    assert len(search._free_kinds()) == free
    for start, goal in np.random.default_rng(0).integers(world.panel.colours, size=(12, 2, 6)):
        plan = search(world.state(start), world.state(goal))
        assert plan.is_complete
        assert pressed(world, start, plan.kinds).tolist() == goal.tolist()
        assert len(plan.kinds) == world.panel.fewest_presses(start, goal)
        if free == 6:  # twice the square root of the number of states
            assert plan.imagined == 2 * world.panel.colours**3


def test_every_state_can_be_a_goal(learned):
    world = learned("contagious")
    search, start = ImaginedSearch(*world.models, nodes=2000, proposals=1), world.state(ON)
    assert all(search(start, goal).is_complete for goal in world.graph.x)
    assert len(world.graph.x) == 64


def test_the_observed_graph_alone_gives_true_routes(learned):
    world = learned("toggle")
    plan = ObservedSearch(*world.models, world.graph)(world.state(OFF), world.state(ON))
    assert pressed(world, OFF, plan.kinds).tolist() == ON.tolist()


def test_beyond_its_budget_it_says_so_and_gives_the_best_that_it_found(learned):
    world = learned("contagious")
    planner = EventPlanner(ImaginedSearch(*world.models, nodes=5, proposals=1), world.graph)
    plan = planner.search(world.state(OFF), world.state(ON))
    assert (plan.is_complete, plan.imagined) == (False, 5 + 1)
    assert pressed(world, OFF, plan.kinds).sum() > 0
    inputs = {"observation": world.seen(OFF), "desired_goal": world.seen(ON)}
    with pytest.warns(UserWarning, match="no plan reaches the goal among 6 imagined states"):
        assert planner(inputs)["no_plan"]


def test_it_follows_its_plan_and_plans_again_after_a_slip_or_a_delay(learned):
    world, searches = learned("toggle"), []
    planner = EventPlanner(ImaginedSearch(*world.models, 2000, 1), world.graph, settle=2)
    planner.search.register_forward_hook(lambda *_: searches.append(1))
    goal, last = np.array([1, 0, 0, 0, 0, 0]), {}

    def after(lights, steps):
        nonlocal last
        inputs = {"observation": world.seen(lights), "desired_goal": world.seen(goal)}
        for _ in range(steps):
            last = planner.observe(inputs, last)
        return last["event"]

    lights = pressed(world, OFF, after(OFF, 1))
    assert torch.equal(last["subgoal"], world.seen(lights))
    second = after(lights, 3)
    assert len(searches) == 1
    after(lights, 30)  # a press takes 13 steps
    assert (len(searches), last["failures"][second].item()) == (2, 1)

    lights = pressed(world, lights, (second + 1) % 6)
    for _ in range(world.panel.fewest_presses(lights, goal)):
        lights = pressed(world, lights, after(lights, 3))
    assert (len(searches), lights.tolist()) == (3, goal.tolist())
    assert after(lights, 3) == -1
