# mirage-tl fit --config configs/encoder.yaml --data.path RUN_OR_TRAJECTORIES
model:
  class_path: mirage_tl.models.encoder.Encoder
trainer: {log_every_n_steps: 25}
