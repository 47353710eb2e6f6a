"""A panel of six buttons under a hand, with several rules for what a press does."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

BUTTONS = 6
SITES = np.array([[number % 3, number // 3] for number in range(BUTTONS)], float)


def toggle(lights, button):
    """Its own light and the next two."""
    return lights ^ np.isin(np.arange(BUTTONS), button + np.arange(3))


def three_colours(lights, button):
    return (lights + np.isin(np.arange(BUTTONS), button + np.arange(2))) % 3


def locked(lights, button):
    """The last button works only while the first light is on."""
    return lights if button == BUTTONS - 1 and not lights[0] else toggle(lights, button)


def contagious(lights, button):
    """A light that is on also toggles the next, so the order of presses matters."""
    return lights ^ np.isin(np.arange(BUTTONS), [button, button + lights[button]])


RULES = {rule.__name__: rule for rule in (toggle, three_colours, locked, contagious)}


class Panel:
    """Its observations are the hand, the buttons' depths and one-hot lights, shuffled."""

    def __init__(self, rule):
        self.rule, self.colours = RULES[rule], 3 if rule == "three_colours" else 2
        self.order = np.random.default_rng(0).permutation(3 + BUTTONS * (1 + self.colours))

    def reset(self, lights):
        self.hand, self.lights = np.array([1.0, 0.5, 0.6]), np.array(lights)
        return self.observation(self.lights)

    def _depths(self):
        return (np.abs(SITES - self.hand[:2]).max(1) < 0.35) * max(0.0, -self.hand[2])

    def observation(self, lights):
        values = [self.hand, self._depths(), np.eye(self.colours)[lights].ravel()]
        return np.concatenate(values)[self.order].astype(np.float32)

    def step(self, action):
        was_up = self._depths() == 0
        self.hand = (self.hand + 0.3 * np.clip(action, -1, 1)).clip([-1, -1, -0.3], [3, 2, 1])
        for button in np.flatnonzero(was_up & (self._depths() > 0)):
            self.lights = self.rule(self.lights, button)
        return self.observation(self.lights)

    def play(self, episodes=40, presses=16):
        rng, rows = np.random.default_rng(0), []
        for _ in range(episodes):
            seen = self.reset(rng.integers(self.colours, size=BUTTONS))
            for site in SITES[rng.integers(BUTTONS, size=presses)]:
                for height in [0.6] * 7 + [-0.2] * 3 + [0.6] * 3:
                    action = (np.append(site, height) - self.hand) / 0.3 + rng.normal(0, 0.1, 3)
                    rows.append([seen, action.clip(-1, 1), False])
                    seen = self.step(action)
            rows[-1][2] = True
        columns = map(np.array, zip(*rows, strict=True))
        return dict(zip(("observations", "actions", "terminals"), columns, strict=True))

    def fewest_presses(self, start, goal):
        """By breadth-first search under the true rule, or None."""
        seen = layer = {tuple(start)}
        for presses in range(100):
            if tuple(goal) in layer:
                return presses
            after = {tuple(self.rule(np.array(s), b)) for s in layer for b in range(BUTTONS)}
            layer, seen = after - seen, seen | after
        return None


@pytest.fixture(scope="session")
def panels():
    @cache
    def with_rule(rule):
        panel = Panel(rule)
        return SimpleNamespace(panel=panel, data=panel.play())

    return with_rule
