# mirage-tl fit --config configs/l3p.yaml --data.path l3p-pointmaze
model:
  class_path: mirage_tl.models.l3p.L3P
  init_args:
    # As in the preset. A run scales the two lengths to its maze.
    config: {steps: 400000, hidden: [128, 128, 128], reach: 0.2, wavelength: 4.0}
