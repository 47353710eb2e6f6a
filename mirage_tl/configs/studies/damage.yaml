title: Whole data, a planted edge, one-way data and random removal
table: graph
seeds: [1, 2, 3]
overrides: [evaluation.episodes=32]
conditions:  # each planted edge passes through a wall
  U: ["bridging.planted=[[-4, 3, -4, -3]]"]
  Medium:
    - env.maze=medium
    - graph.nodes=1000
    - collect.num_envs=512
    - bridging.planted=[[10, 5, 10, -1]]
runs:
  whole: {config: gaps, overrides: ["bridging.planted=[]", evaluation.episodes=96]}
  planted: {config: gaps, overrides: [feedback.when=never]}
  planted + replanning: {config: gaps, overrides: [feedback.rounds=0]}
  planted + feedback: {config: gaps}
  one way, directed, no bridging:
    config: controls
    overrides: ["bridging.planted=[]", damage.kind=one_way, graph.directed=true]
  one way, checked + feedback:
    config: gaps
    overrides: ["bridging.planted=[]", damage.kind=one_way]
  97% removed, no bridging:
    config: controls
    overrides: ["bridging.planted=[]", damage.kind=random, damage.share=0.97]
  97% removed, checked + feedback:
    config: gaps
    overrides: ["bridging.planted=[]", damage.kind=random, damage.share=0.97]
