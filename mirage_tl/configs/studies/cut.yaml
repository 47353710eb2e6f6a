title: The whole recipe on cut data
table: graph
seeds: [1]
runs:
  umaze-cut: {config: umaze-cut}
