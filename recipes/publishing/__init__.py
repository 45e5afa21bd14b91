"""Model cards, and publishing on the Hugging Face Hub."""

from inkgpt.recipes.publishing.access import check_push
from inkgpt.recipes.publishing.model_card import write_model_card
from inkgpt.recipes.publishing.upload import push_folder

__all__ = ["check_push", "push_folder", "write_model_card"]
