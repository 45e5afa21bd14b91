# inkgpt sft --config sft.yaml --dataset_name YOUR_FILE
# The keys are the flags, and a flag on the command line wins.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: runs/sft
num_train_epochs: 1
per_device_train_batch_size: 8
max_length: 1024
use_peft: false
report_to: none
