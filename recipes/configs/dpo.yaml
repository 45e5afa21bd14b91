# inkgpt dpo --config dpo.yaml --dataset_name YOUR_PAIRS
model_name_or_path: runs/sft
output_dir: runs/dpo
num_train_epochs: 1
per_device_train_batch_size: 8
beta: 0.1
use_peft: false
report_to: none
