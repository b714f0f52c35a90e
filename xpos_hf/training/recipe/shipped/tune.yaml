# A short fine-tuning of all weights after `xpos-hf convert`. Give the checkpoint with --from.
# With a block size of up to 1,024 tokens, these sequences are long enough to train the model across block
# boundaries, and with its attention sinks moved to the start of the previous block.
start_from: ""  # The checkpoint to fine-tune. Left empty, it makes --from required.
data:
  row_length: 4096
  validation_tokens: 32_768
training:
  max_steps: 200
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  gradient_accumulation_steps: 4
  learning_rate: 5e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  activation_checkpointing: true
  logging_steps: 5
  eval_steps: 50
  save_steps: 50
