# The recipe of xpos_hf.DEMO_MODEL, of 3.8M parameters: minutes on a GPU, or some hours on two cores.
model:
  vocab_size: 4096
  hidden_size: 256
  intermediate_size: 544
  num_hidden_layers: 5
  num_attention_heads: 4
  head_dim: 32
  global_layers: [2]
  tie_word_embeddings: true
  training_length: 32  # Blocks of 16 leave more to the global layer, which then recalls more.
  xpos_scale_base: 64  # Twice the training length, which recalls more than the paper's half.
  qk_norm: true
  attention_bias: true  # A head can then attend by position alone, and copying sets in sooner.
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
