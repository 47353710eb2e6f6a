# mirage-tl fit --config configs/explorer.yaml --data.path RUN
model:
  class_path: mirage_tl.models.ppo.Explorer
  init_args:
    config: {}  # the defaults of a run's `explorer` section
