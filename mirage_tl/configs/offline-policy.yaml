# mirage-tl fit --config configs/offline-policy.yaml --data.path RUN
model:
  class_path: mirage_tl.models.offline.OfflinePolicy
  init_args:
    config: {offline: true}  # and the other settings of a run's `policy` section
trainer: {log_every_n_steps: 25}
