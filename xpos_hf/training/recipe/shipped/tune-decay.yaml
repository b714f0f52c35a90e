# Fine-tuning that restores the recall which a model loses in `convert --decay`.
# It trains a LoRA adapter and merges it at the end. It needs PEFT.
start_from: ""  # The checkpoint to fine-tune. Left empty, it makes --from required.
lora:  # The xPos decay affects only queries and keys, so only their projections are adapted.
  rank: 64
  alpha: 128
  target_modules: [q_proj, k_proj]
data:
  validation_tokens: 8192
  copying: 0.5  # Copying exercises, since ordinary text seldom needs the distant tokens that the decay weakens.
training:
  max_steps: 120
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 0.05
  logging_steps: 5
  eval_steps: 120
  save_steps: 20
