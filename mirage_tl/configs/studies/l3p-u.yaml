title: L3P in the U point maze, from end to end
table: success
runs:
  L3P: {config: l3p-pointmaze}
