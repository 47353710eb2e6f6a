# mirage-tl fit --config configs/policy.yaml --data.path RUN
model:
  class_path: mirage_tl.models.ppo.PPO
