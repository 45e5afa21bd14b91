"""Attention for a compiled step of a batch, at a cost that follows each row's own length and not the longest's.

Generated loops cannot be ragged, so the rows are cut into pages of one size. Each page is attended to by itself, and a
row's pages are then weighed by their shares of its softmax.
"""

from typing import NamedTuple

import torch
from torch import Tensor

PAGE_TOKENS = 32


class Pages(NamedTuple):
    slots: Tensor  # [rows]
    last_pages: Tensor  # [rows]: the number, in its row, of the page that gets the new token
    last_places: Tensor  # [rows]: the new token's place in that page
    owners: Tensor  # [pages]: the row of each
    numbers: Tensor  # [pages]: the number of each in its row
    mask: Tensor  # [pages, PAGE_TOKENS]: -inf past the row's end
    table: Tensor  # [rows, most pages in a row]: each row's pages, as indices of `owners`
    table_mask: Tensor  # the same shape: -inf past the row's last page


def cut_into_pages(positions: Tensor, window: int | None = None) -> Pages:
    def masked_after(last: Tensor, size: int) -> Tensor:
        return torch.where(torch.arange(size) > last[:, None], -torch.inf, 0.0)

    last_pages = positions // PAGE_TOKENS
    owners, widest = torch.repeat_interleave(last_pages + 1), int(last_pages.max()) + 1
    firsts = (last_pages + 1).cumsum(0) - last_pages - 1
    numbers = torch.arange(len(owners)) - firsts[owners]
    offsets = positions[owners] - numbers * PAGE_TOKENS  # of each row's new token, from the start of each page
    mask = masked_after(offsets, PAGE_TOKENS)
    if window is not None:  # not -inf, since a whole page can lie before the window
        mask.masked_fill_(torch.arange(PAGE_TOKENS) <= offsets[:, None] - window, -1e30)
    return Pages(
        slots=torch.arange(len(positions)),
        last_pages=last_pages,
        last_places=positions % PAGE_TOKENS,
        owners=owners,
        numbers=numbers,
        mask=mask,
        table=firsts[:, None] + torch.arange(widest).minimum(last_pages[:, None]),
        table_mask=masked_after(last_pages, widest),
    )


def attend_pages(pages: Pages, keys: Tensor, values: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Store and attend over one new token in each slot. keys, values: [rows, heads, pages, PAGE_TOKENS, head_dim]."""
    keys[pages.slots, :, pages.last_pages, pages.last_places] = key.to(keys.dtype)
    values[pages.slots, :, pages.last_pages, pages.last_places] = value.to(keys.dtype)
    # The compiler fuses these gathers into the loops that read them: [pages, heads, 1, PAGE_TOKENS, head_dim].
    keys, values = (states[pages.owners, :, pages.numbers][:, :, None].float() for states in (keys, values))
    query = query.float().unflatten(1, (keys.shape[1], -1))[pages.owners]  # [pages, heads, group, head_dim]
    scores = (query[..., None, :] * keys).sum(-1) * keys.shape[-1] ** -0.5 + pages.mask[:, None, None]
    peaks = scores.amax(-1)
    weights = (scores - peaks[..., None]).exp()  # [pages, heads, group, PAGE_TOKENS]
    sums = (weights[..., None] * values).sum(-2)
    scales = (peaks[pages.table] + pages.table_mask[..., None, None]).softmax(1)  # [rows, its pages, heads, group]
    return (scales[..., None] * sums[pages.table]).sum(1) / (scales * weights.sum(-1)[pages.table]).sum(1)[..., None]
