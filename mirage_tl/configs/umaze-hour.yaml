# The default recipe for an hour of two cores. Validation gives the curve of goals against minutes.
policy: {steps: 42000000}
trainer: {limit_val_batches: 1, val_check_interval: 0.1}
