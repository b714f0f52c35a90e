# A model with the shape of `tiny`, trained for long enough to learn to copy from its context.
# It trains in about half an hour on one CPU core.
model:
  vocab_size: 2048
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 3
  num_attention_heads: 4
  tie_word_embeddings: true
  training_length: 256
  xpos_scale_base: 512  # Twice the training length. This gives better recall than the paper's value, half of it.
  qk_norm: true
  attention_bias: true  # Lets a head attend by position alone, so the model learns to copy sooner.
data:
  tokenizer_characters: 10_000_000
  validation_tokens: 65_536
  copying: 0.08
training:
  max_steps: 4000
  per_device_train_batch_size: 8
  optim: muon
  optim_args: momentum=0.8
  learning_rate: 1e-2
  lr_scheduler_type: linear
  warmup_steps: 60
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 100
  eval_steps: 1000
  save_steps: 500
