# mirage-tl fit --config configs/inverse.yaml --data.path RUN
model:
  class_path: mirage_tl.models.inverse.InverseModel
  init_args:
    config: {}  # the defaults of a run's `inverse` section
trainer: {log_every_n_steps: 25}
