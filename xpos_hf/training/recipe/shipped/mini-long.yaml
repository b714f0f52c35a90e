# A model of a million parameters with one global layer, which recalls text from far beyond the length of its
# training sequences. It trains in a quarter of an hour on one CPU core.
model:
  vocab_size: 2048
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  global_layers: [2]
  tie_word_embeddings: true
  training_length: 64
  xpos_scale_base: 128  # Twice the training length. This gives better recall than the paper's value, half of it.
  qk_norm: true
  attention_bias: true  # Lets a head attend by position alone, so the model learns to copy sooner.
data:
  tokenizer_characters: 10_000_000
  validation_tokens: 65_536
  row_length: 512
  copying: 0.3
  long_rows: 0.25
  long_row_length: 8192
training:
  max_steps: 1600
  per_device_train_batch_size: 4
  optim: muon
  optim_args: momentum=0.8
  learning_rate: 1e-2
  lr_scheduler_type: linear
  warmup_steps: 60
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 50
  eval_steps: 800
  save_steps: 400
