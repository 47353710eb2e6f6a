import base64
import ctypes.util
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import imageio.v3 as iio
import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data

from mirage_tl.cli import main
from mirage_tl.evaluation.diagnosis import failures
from mirage_tl.evaluation.tables import success_interval


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text += data


def test_a_run_writes_a_page_that_holds_its_pictures(tiny_run):
    page = Page(tiny_run / "report.html")
    for topic in ("graph", "subgoals", "failed", "latents", "world model"):
        (source,) = (source for caption, source in page.images.items() if topic in caption)
        assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[:4] == b"\x89PNG"
    assert "0.00 ± 0.00" in page.text


def test_runs_are_compared_and_their_words_stay_text(run_copy):
    name = '<script>$x^$ {a} & "b"'
    config = run_copy.rename(name) / "config.yaml"
    config.write_text(config.read_text().replace("data: null", "data: <iframe src=x>"))
    config.with_name("forward.pt").unlink()
    Path("plain").symlink_to(name)
    assert main(["report", name, "plain", "--episodes", "2", "--out", "a/both.html"]) == 0
    page = Page("a/both.html")
    assert not page.tags & {"script", "iframe", "link"}
    for words in (f"1. {name}", "2. plain", "<iframe src=x>", "Settings that differ"):
        assert words in page.text


def test_wilsons_interval_by_hand():
    assert success_interval(1.0, 50) == pytest.approx((50 / (50 + 1.96**2), 1), abs=1e-4)


def test_each_failure_has_its_first_cause():
    """Nodes 0 and 1 are joined, and 2 stands alone. All the episodes end at node 0."""
    pos, edges = torch.tensor([[0.0], [5], [9]]), torch.tensor([[0, 1], [1, 0]])
    graph = Data(x=pos, pos=pos, edge_index=edges, edge_weight=torch.ones(2))
    columns = {
        "fallen": [True, False, False, False, False, False],
        "targets": [[[goal]] for goal in (9.0, 9, 5, 5, 5, 5)],
        "positions": [[[before], [0.0]] for before in (0, 0, 0.5, 3, 3, 0)],
        "goals": [0, 0, 0, 0, 1, 1],
    }
    episodes = TensorDict({key: torch.tensor(values) for key, values in columns.items()}, [6])

    def found():
        return {k: v.nonzero()[:, 0].tolist() for k, v in failures(episodes, graph, 1.0).items()}

    assert found() == {"fell": [0], "no route": [1], "stuck": [2, 5], "out of time": [3]}
    episodes["ended_at_goal"] = episodes["goals"] > 0  # with one goal, resting there is no failure
    assert found()["stuck"] == [2]


@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="needs Mesa's EGL")
@pytest.mark.slow
def test_a_video_shows_the_goal_and_the_subgoal_without_a_display(tiny_run, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    command = [sys.executable, "-m", "mirage_tl", "eval", tiny_run, "--episodes", "1", "--video"]
    subprocess.run(command, check=True)
    frames = iio.imread("lightning_logs/episode.gif").astype(int)
    red, green, blue = frames[-1].transpose(2, 0, 1)[:3]
    assert len(frames) == 10
    assert ((red > 2 * green + 20) & (red > 2 * blue)).sum() > 50
    assert ((green > blue + 60) & (green > red + 60)).sum() > 10


def test_a_videos_name_is_checked_first(capsys, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    assert main(["eval", "umaze", "--video", "film.avi"]) == 2
    assert "a .gif or an .mp4" in capsys.readouterr().err


@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="needs Mesa's EGL")
@pytest.mark.slow
def test_a_benchmarks_video_is_drawn_by_its_own_environment(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    command = [sys.executable, "-m", "mirage_tl", "eval", "cube-triple-play", "--episodes", "1"]
    subprocess.run([*command, "--video"], check=True)
    frames = iio.imread("lightning_logs/episode.gif").astype(int)
    assert frames.shape[1:3] == (200, 200)
    assert len(frames) > 10
    assert abs(frames[0] - frames[-1]).mean() > 1
