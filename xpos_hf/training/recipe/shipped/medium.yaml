# A model with the xPos paper's shape and about 360M parameters, trained here on 7.3B tokens.
model:
  vocab_size: 50304
  hidden_size: 1024
  intermediate_size: 2816
  num_hidden_layers: 24
  num_attention_heads: 16
  tie_word_embeddings: true
  training_length: 1024
  qk_norm: true
training:
  max_steps: 14000
  per_device_train_batch_size: 8
  tokens_per_step: 524_288  # The total over all devices, however many there are.
  optim: muon
  learning_rate: 3e-3
  lr_scheduler_type: linear
  warmup_steps: 0.03
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 10
  eval_steps: 250
  save_steps: 250
