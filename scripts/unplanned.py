"""Prints the score of each run's own policy with no planner: the goal is its subgoal.

.venv/bin/python scripts/unplanned.py RUN...
"""

import json
import sys

from mirage_tl.agent import Agent
from mirage_tl.evaluation.score import evaluate, summarise
from mirage_tl.runs import Run

EPISODES = 128

if __name__ == "__main__":
    scores = {}
    for source in sys.argv[1:]:
        run = Run.open(source)
        run.config.planner.source = "none"
        scores[source] = summarise(evaluate(Agent(run), EPISODES, run.seed_for("evaluation")))
    print(json.dumps(scores, indent=2))
