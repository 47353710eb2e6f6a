title: The whole recipe on cut data
table: graph
runs:
  umaze-cut: {config: umaze-cut}
