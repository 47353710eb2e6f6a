# mirage-tl fit --config configs/strides.yaml --data.path RUN
model:
  class_path: mirage_tl.maze.multistep.MultiStepModel
trainer: {log_every_n_steps: 25}
