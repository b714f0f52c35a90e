# The `tune` recipe with a LoRA adapter, which is merged at the end. It needs PEFT.
start_from: ""  # The checkpoint to fine-tune. Left empty, it makes --from required.
lora:
  rank: 16
  alpha: 32
data:
  row_length: 4096
  validation_tokens: 32_768
training:
  max_steps: 200
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  gradient_accumulation_steps: 4
  learning_rate: 5e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  activation_checkpointing: true
  logging_steps: 5
  eval_steps: 50
  save_steps: 50
