# The recipe of xpos_hf.DEMO_MODEL, which has 3.8M parameters.
# It trains in minutes on a GPU, or in some hours on two CPU cores.
model:
  vocab_size: 4096
  hidden_size: 256
  intermediate_size: 544
  num_hidden_layers: 5
  num_attention_heads: 4
  head_dim: 32
  global_layers: [2]
  tie_word_embeddings: true
  training_length: 32  # Blocks of only 16 tokens make the model rely on its global layer, which improves recall.
  xpos_scale_base: 64  # Twice the training length. This gives better recall than the paper's value, half of it.
  qk_norm: true
  attention_bias: true  # Lets a head attend by position alone, so the model learns to copy sooner.
data:
  tokenizer_characters: 30_000_000
  row_length: 1024
  copying: 0.22
  long_rows: 0.26
  long_row_length: 32_768
training:
  max_steps: 4000
  per_device_train_batch_size: 8
  optim: muon
  optim_args: momentum=0.9
  learning_rate: 8e-3
  lr_scheduler_type: linear
  warmup_steps: 60
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 100
  eval_steps: 1000
  save_steps: 250
