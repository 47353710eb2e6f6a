# mirage-tl fit --config configs/l3p.yaml --data.path l3p-pointmaze
model:
  class_path: mirage_tl.models.l3p.L3P
  init_args: {steps: 400000, hidden: [128, 128, 128]}  # as in the preset
