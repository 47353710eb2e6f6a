# mirage-tl fit --config configs/forward.yaml --data.path RUN
model:
  class_path: mirage_tl.models.forward.ForwardModel
trainer: {log_every_n_steps: 25}
