# A model of about a million parameters, which trains in minutes on a laptop's CPU.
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
data:
  tokenizer_characters: 10_000_000
  validation_tokens: 32_768
training:
  max_steps: 1000
  per_device_train_batch_size: 8
  optim: muon
  optim_args: momentum=0.8  # A batch this small trains better with less momentum than the usual 0.95.
  learning_rate: 1e-2
  lr_scheduler_type: linear
  warmup_steps: 0.05
  weight_decay: 0.1
  adam_beta2: 0.95
  logging_steps: 50
  eval_steps: 250
  save_steps: 250
