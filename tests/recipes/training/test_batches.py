from dataclasses import replace

from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from inkgpt.recipes.training.batches import Batches, micro_batches


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 500), st.integers(1, 5))
def test_micro_batches_hold_everything_once_and_fit(sizes, max_tokens, processes):
    groups = micro_batches(sizes, max_tokens, processes)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    assert len(groups) % processes == 0
    assert all(len(group) == 1 or sum(sizes[index] for index in group) <= max_tokens for group in groups)


def test_each_epoch_is_a_new_order_of_every_row_and_can_be_joined_midway():
    def rows(batches):
        return [example["n"] for batch in batches for example in batch["examples"]]

    batches = Batches(Dataset.from_dict({"n": range(23)}), 5, seed=0)
    first, second = rows(batches), rows(replace(batches, epoch=1))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(23))
    assert rows(replace(batches, epoch=1, skip=2)) == second[10:]
