# mirage-tl fit --config configs/inverse.yaml --data.path RUN
model:
  class_path: mirage_tl.models.inverse.InverseModel
trainer: {log_every_n_steps: 25}
