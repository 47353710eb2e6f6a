title: L3P in the U point maze, from end to end
table: success
seeds: [3, 4, 5]
runs:
  L3P: {config: l3p-pointmaze}
