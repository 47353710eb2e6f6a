# Two long walls 0.3 m thick, and nodes about 4.5 m wide: a node can reach across a wall.
recipe: controls
env:
  maze: ["#######", "#.....#", "#####.#", "#.....#", "#.#####", "#.....#", "#######"]
  wall_thickness: 0.3
collect: {num_envs: 384}
encoder:
  waves: 64
  window: 100
  temperature: 0.3
  mask_probability: 0.8
  inverse_weight: 0
  reconstruction_weight: 0
graph: {nodes: 28}
