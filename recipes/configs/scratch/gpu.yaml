# Each stage's flags for `inkgpt scratch` on one GPU. A starting point: it has not been run on one.
train_tokenizer:
  vocab_size: 32768
pretrain:
  preset: base
  max_length: 1024
  max_minutes: 120 # or four passes over the text, if that is sooner
  num_train_epochs: 4
sft:
  num_train_epochs: 2
  learning_rate: 3.0e-4
  per_device_train_batch_size: 32
reward:
  per_device_train_batch_size: 32
ppo:
  max_steps: 100
  per_device_train_batch_size: 64
  max_completion_length: 128
