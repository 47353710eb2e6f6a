# mirage-tl fit --config configs/l3p.yaml --data.path l3p-pointmaze
model:
  class_path: mirage_tl.models.l3p.L3P
  init_args:
    config: {reach: 0.2, wavelength: 4.0}  # as in the preset: a run scales these two to its maze
