# inkgpt reward --config reward.yaml --dataset_name YOUR_PAIRS
model_name_or_path: runs/sft
output_dir: runs/reward
num_train_epochs: 1
per_device_train_batch_size: 8
max_length: 1024
use_peft: false
report_to: none
