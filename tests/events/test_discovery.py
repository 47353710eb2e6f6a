import numpy as np
import pytest
import torch

import mirage_tl
from mirage_tl.errors import InputError
from mirage_tl.events.discovery import EventDiscovery
from mirage_tl.events.space import EventSpace


def discovered(arrays):
    data = mirage_tl.load_dataset(arrays, position=())
    return data, EventDiscovery().build(data)


@pytest.mark.parametrize("rule", ["toggle", "three_colours", "locked", "contagious"])
def test_each_button_is_one_kind_whatever_it_does(panels, rule):
    world = panels(rule)
    data, events = discovered(world.data)
    hand = data["observation"][events["end"]][:, np.argsort(world.panel.order)[:2]].round()
    pairs = torch.column_stack([events["kind"], hand]).unique(dim=0)
    assert pairs[:, 0].tolist() == list(range(6))
    assert sorted(world.panel.order[events["passing"]]) == [0, 1, 2]


def carrying(objects=2, episodes=12):
    """A hand moves square blocks about. The columns are x, y, cos and sin of it and of each."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        poses = rng.uniform(-3, 3, (1 + objects, 3))
        for block in 1 + rng.integers(objects, size=8):
            grip = poses[block] + [0, 0, np.pi / 2 * rng.integers(-2, 3)]
            for end, moved in ((grip, [0]), (rng.uniform(-3, 3, 3), [0, block])):
                for step in np.diff(
                    np.linspace(poses[0], end, 13) + rng.normal(0, 0.01, (13, 3)), axis=0
                ):
                    rows.append(
                        np.column_stack(
                            [poses[:, :2], np.cos(poses[:, 2]), np.sin(poses[:, 2])]
                        ).ravel()
                    )
                    poses[moved] += step
        rows += [rows[-1]] * 8
    terminals = np.arange(1, len(rows) + 1) % (len(rows) // episodes) == 0
    return {
        "observations": np.array(rows),
        "actions": rng.random((len(rows), 2)),
        "terminals": terminals,
    }


def test_blocks_are_found_with_their_places_and_symmetry_in_shuffled_and_rescaled_columns():
    arrays, order = carrying(), np.random.default_rng(1).permutation(12)
    arrays["observations"][:, 4] = 7 - 100 * arrays["observations"][:, 4]
    data, events = discovered(arrays | {"observations": arrays["observations"][:, order]})
    space = EventSpace(events)
    assert sorted(map(sorted, order[space.place_columns].tolist())) == [[4, 5], [8, 9]]
    assert space.family.tolist() == [0, 0]
    assert space.grip_turns.abs().tolist() == [[4, 4], [4, 4]]
    assert space.kind_counts.sum() > 0.9 * 12 * 8

    known = events["kind"] >= 0
    held, kind = data["observation"][events["end"][known]], events["kind"][known]
    apart = (space.place_of(space.encode(held), kind) - space.hand(held)).norm(dim=-1)
    assert apart.median() < space.tolerance / 2
    assert space.misalignment(held)[space.carried(kind)].cos().median() > 0.95
    decoded = space.decode(space.encode(held), torch.zeros(12))
    columns = space.place_columns.flatten()
    torch.testing.assert_close(decoded[:, columns], held[:, columns], atol=1e-3, rtol=1e-4)


def test_a_decoded_state_has_every_column_of_its_switches(panels):
    data, events = discovered(panels("toggle").data)
    space, seen = EventSpace(events), data["observation"][::50]
    assert (space.switches, len(space.level_columns)) == (6, 12)
    decoded = space.decode(space.encode(seen), seen[0])
    assert torch.equal(decoded[:, space.level_columns], seen[:, space.level_columns])


def test_data_with_no_events_is_refused(panels):
    walk = np.random.default_rng(0).normal(size=(3000, 5)).cumsum(0)
    with pytest.raises(InputError, match=r"no events: no column rests.*offline-graph"):
        discovered({"observations": walk, "actions": walk[:, :2]})
    with pytest.raises(InputError, match=r"it has \d+ lasting changes, and 40 are needed"):
        discovered({key: rows[:300] for key, rows in panels("toggle").data.items()})
