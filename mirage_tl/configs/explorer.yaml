# mirage-tl fit --config configs/explorer.yaml --data.path RUN
model:
  class_path: mirage_tl.models.ppo.Explorer
