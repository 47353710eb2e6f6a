# mirage-tl fit --config configs/distance.yaml --data.path RUN
model:
  class_path: mirage_tl.models.distance.GoalDistance
trainer: {log_every_n_steps: 25}
