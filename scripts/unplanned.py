"""Prints the score of each run's own policy with no planner: the goal is its subgoal.

.venv/bin/python scripts/unplanned.py RUN...
"""

import json
import sys

import mirage_tl
from mirage_tl.evaluation.episodes import play
from mirage_tl.evaluation.score import scoring_env, summarise
from mirage_tl.transforms import Unplanned

EPISODES = 64

if __name__ == "__main__":
    scores = {}
    for source in sys.argv[1:]:
        agent = mirage_tl.load(source)
        env = scoring_env(agent, EPISODES, agent.run.seed_for("evaluation"))
        env.transform[0] = Unplanned(agent.run.robot.goal_size)
        scores[source] = summarise(play(env, agent.actor).exclude("ended_at_goal"))
    print(json.dumps(scores, indent=2))
