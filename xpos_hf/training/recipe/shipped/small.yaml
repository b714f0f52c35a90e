# A model of about 124M parameters, trained on 2.6B tokens. It is sized for one GPU.
model:
  vocab_size: 50304
  hidden_size: 768
  intermediate_size: 2048
  num_hidden_layers: 12
  num_attention_heads: 12
  tie_word_embeddings: true
  training_length: 1024
  xpos_scale_base: 2048  # Twice the training length. This gives better recall than the paper's value, half of it.
  qk_norm: true
training:
  max_steps: 5000
  per_device_train_batch_size: 16
  tokens_per_step: 524_288  # The total over all devices, however many there are.
  optim: muon
  learning_rate: 4e-3
  lr_scheduler_type: linear
  warmup_steps: 0.03
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 10
  eval_steps: 250
  save_steps: 250
