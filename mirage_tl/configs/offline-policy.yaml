# mirage-tl fit --config configs/offline-policy.yaml --data.path RUN
model:
  class_path: mirage_tl.models.offline.OfflinePolicy
trainer: {log_every_n_steps: 25}
