"""Prints the score of each run's own policy with no planner: the goal is its subgoal.

.venv/bin/python scripts/unplanned.py RUN...
"""

import json
import sys

from mirage_tl.agent import Agent
from mirage_tl.evaluation.score import summarise
from mirage_tl.parts.values import seed_for
from mirage_tl.runs.run import Run

EPISODES = 64

if __name__ == "__main__":
    scores = {}
    for source in sys.argv[1:]:
        run = Run.open(source)
        run.config["evaluation"] |= {"episodes": EPISODES}
        agent = Agent(run.final().get(run.actor), None, run.get("robot"))
        seed = seed_for(run.config["seed"], "evaluation")
        scores[source] = summarise(run.part("evaluation").play(agent, run.get("task"), seed))
    print(json.dumps(scores, indent=2))
