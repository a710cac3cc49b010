"""The models and data of the 1-bit study.

As on a GPU, a layer sums in fp32 and stores fp16. That overflows in the same places, and a CPU does it far faster.
"""

from __future__ import annotations

import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 32


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight.float(), self.bias.float()).half()


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float()).half()


class Task(nn.Module):
    """Its forward returns the loss on a batch from `draw`."""

    def draw(self, size: int, generator: torch.Generator, held_out: bool = False) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Classifier(Task):
    """Labels a bag of tokens by the sum of hidden scores. With `rare`, token frequencies follow Zipf's law."""

    def __init__(self, rare: bool) -> None:
        super().__init__()
        words, classes = (1000 if rare else 50), 4
        self.frequencies = torch.arange(1.0, words + 1) ** (-1.3 if rare else 0.0)
        self.scores = torch.randn(words, classes)
        self.embedding, self.hidden, self.head = nn.Embedding(words, 16), Linear(16, WIDTH), Linear(WIDTH, classes)

    def draw(self, size: int, generator: torch.Generator, held_out: bool = False) -> tuple[Tensor, Tensor]:
        tokens = torch.multinomial(self.frequencies, size * 8, True, generator=generator).view(size, 8)
        return tokens, self.scores[tokens].sum(1).argmax(1)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(self.hidden(self.embedding(tokens).mean(1)).relu()).float(), labels)


class Block(nn.Module):
    """Laid out like BERT's, the model that 1-bit Adam was made for: each norm follows its residual sum."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(Linear(WIDTH, 2 * WIDTH), nn.ReLU(), Linear(2 * WIDTH, WIDTH))
        self.first_norm, self.second_norm = Norm(WIDTH), Norm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).float().unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        scores = (query @ key.transpose(2, 3) / query.size(3) ** 0.5).half().float()
        weights = (scores + torch.full(scores.shape[2:], -torch.inf).triu(1)).softmax(3)
        x = self.first_norm(x + self.mix((weights @ value).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed(x))


class Transformer(Task):
    """Predicts Python's reference manual: its 500 commonest words with `rare`, or else its 40 commonest characters."""

    CONTEXT = 16

    def __init__(self, rare: bool) -> None:
        super().__init__()
        text = " ".join(" ".join(sorted(set(topics.values()))).lower().split())
        pieces, words = (re.findall(r"\w+|\S", text), 500) if rare else (list(text), 40)
        index = {piece: number for number, (piece, _) in enumerate(Counter(pieces).most_common(words - 1), 1)}
        windows = torch.tensor([index.get(piece, 0) for piece in pieces]).unfold(0, self.CONTEXT + 1, self.CONTEXT)
        tenth = torch.arange(len(windows)) % 10 == 0
        self.training_windows, self.held_out_windows = windows[~tenth], windows[tenth]
        self.embedding, self.position = nn.Embedding(words, WIDTH), nn.Embedding(self.CONTEXT, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), Linear(WIDTH, words))
        for table in (self.embedding, self.position):
            nn.init.normal_(table.weight, std=0.1)

    def draw(self, size: int, generator: torch.Generator, held_out: bool = False) -> tuple[Tensor, Tensor]:
        windows = self.held_out_windows if held_out else self.training_windows
        chosen = windows[torch.randint(len(windows), (size,), generator=generator)]
        return chosen[:, :-1], chosen[:, 1:]

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        logits = self.layers(self.embedding(tokens) + self.position.weight)
        return functional.cross_entropy(logits.float().flatten(0, 1), following.flatten())
