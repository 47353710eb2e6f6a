# mirage-tl fit --config configs/strides.yaml --data.path RUN
model:
  class_path: mirage_tl.models.strides.StrideModels
  init_args:
    config: {}  # the defaults of a run's `strides` section
trainer: {log_every_n_steps: 25}
