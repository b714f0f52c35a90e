# Wins back the recall that `convert --decay` costs, with a LoRA adapter that is merged at the end. Needs PEFT.
start_from: ""  # Required. Empty, it stops the run from training a new model instead.
lora:  # The decay acts on queries and keys alone.
  rank: 64
  alpha: 128
  target_modules: [q_proj, k_proj]
data:
  validation_tokens: 8192
  copying: 0.5  # Text alone seldom asks for what the decay has faded.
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
