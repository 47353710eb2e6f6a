# mirage-tl fit --config configs/policy.yaml --data.path RUN
model:
  class_path: mirage_tl.models.ppo.PPO
  init_args:
    config: {}  # the defaults of a run's `policy` section
