"""The language model: DenseCap §3.1.4; lesson 12.

An LSTM reads a region's code, and then says one word at a time.
"""

from contextlib import nullcontext
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.datasets.words import END, PADDING, UNKNOWN
from helpers.densecap.localization import masked_mean


class State(NamedTuple):
    """Where R captions have got to. Each part is R×hidden."""

    h: Tensor
    c: Tensor
    hint: Tensor  # what the shortcut adds to h before each word is read; zeros without one

    def take(self, rows: Tensor) -> "State":
        return State(*(part[rows] for part in self))


class LanguageModel(nn.Module):
    """In the paper the code is only the LSTM's first input, and it must remember it from there.

    With the `shortcut` it also goes straight to every word's output, which is learnt far sooner.
    """

    def __init__(self, code: int, hidden: int, words: int, shortcut: bool = False) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.encode = nn.Linear(code, hidden)
        self.embed = nn.Embedding(words, hidden)
        self.lstm = nn.LSTM(hidden, hidden, batch_first=True)
        self.output = nn.Linear(hidden, words)
        # PyTorch's defaults make the words shout and the LSTM forget, and the code gets lost.
        nn.init.normal_(self.embed.weight, std=0.5)
        nn.init.kaiming_normal_(self.encode.weight)
        nn.init.constant_(self.lstm.get_parameter("bias_hh_l0")[hidden : 2 * hidden], 2)

    def start_as_in_paper(self) -> None:
        """§3.3: Gaussian weights with σ = 0.01. The biases are zero."""
        for values in self.parameters():
            nn.init.normal_(values, std=0.01) if values.dim() > 1 else nn.init.zeros_(values)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.lstm.train()  # it has no dropout, and cuDNN refuses to go backward in eval mode
        return self

    def region(self, codes: Tensor) -> Tensor:
        """The code as the LSTM's first input: R×D -> R×hidden."""
        return self.encode(codes).relu()

    def logits(self, state: State) -> Tensor:
        """For the next word: …×V."""
        return self.output(state.h + state.hint)

    def logit(self, state: State, word: int) -> Tensor:
        """One column of `logits`, for a search that needs no other."""
        weight = self.output.weight[word]
        return state.h @ weight + state.hint @ weight + self.output.bias[word]

    def forward(self, codes: Tensor, words: Tensor) -> Tensor:
        """Logits for each of `words`, given the true ones before it: R×D and R×T -> R×T×V."""
        return self.logits(self.forced(codes, words))

    def forced(self, codes: Tensor, words: Tensor) -> State:
        """Teacher forcing: the state before each of the R×T words, all at once.

        The inputs are the code, START, and the words; the output after the code is ignored.
        """
        said = F.pad(words[:, :-1].clamp(min=0), (1, 0), value=END)  # END doubles as START
        region = self.region(codes)[:, None]
        inputs = torch.cat([region, self.embed(said)], dim=1)
        # Under autocast cuDNN's LSTM may take float16, in which small gradients vanish.
        with torch.autocast("cuda", enabled=False) if inputs.is_cuda else nullcontext():
            h, (_, c) = self.lstm(inputs)
        return State(h[:, 1:], c, region * self.shortcut)

    def nll(self, codes: Tensor, words: Tensor) -> Tensor:
        """The negative log likelihood (NLL) of each word, and 0 for padding: R×T."""
        logits = self(codes, words).float().flatten(0, 1)
        each = F.cross_entropy(logits, words.flatten(), ignore_index=PADDING, reduction="none")
        return each.view_as(words)

    def losses(self, codes: Tensor, words: Tensor, positive: Tensor) -> dict[str, Tensor]:
        """The caption loss (§3.2), over the positives' words: N×B×D, N×B×T and N×B."""
        each = self.nll(codes.flatten(0, 1), words.flatten(0, 1)).view_as(words)
        return {"caption": masked_mean(each, positive[..., None] & (words != PADDING))}

    def step(self, x: Tensor, state: State) -> State:
        """One step of the same LSTM. x is R×hidden, or 1×hidden if all regions read one word."""
        input_weight, state_weight, input_bias, state_bias = self.lstm.parameters()
        gates = F.linear(x, input_weight, input_bias) + F.linear(state.h, state_weight, state_bias)
        let_in, keep, new, let_out = gates.chunk(4, dim=1)
        c = keep.sigmoid() * state.c + let_in.sigmoid() * new.tanh()
        return state._replace(h=let_out.sigmoid() * c.tanh(), c=c)

    def advance(self, words: Tensor, state: State) -> State:
        """The state once each region has said its word (R), or all the same one (1)."""
        return self.step(self.embed(words), state)

    def begin(self, codes: Tensor) -> State:
        """The state after the code and START, from which the first word is read."""
        region = self.region(codes)
        blank = region.new_zeros(1, region.shape[1])
        state = self.step(region, State(blank, blank, region * self.shortcut))
        return self.step(self.embed.weight[END, None], state)

    def next_word(self, state: State) -> Tensor:
        """Log probabilities: R×V."""
        return self.logits(state).log_softmax(1, torch.float32)

    @torch.no_grad()
    def decode(
        self,
        codes: Tensor,
        max_words: int,
        beam: int = 1,
        once: Tensor | None = None,
        cost: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The best caption found for each code (R×T, filled with END), and its log probability.

        It follows the `beam` likeliest beginnings; 1 is greedy. <UNK> and silence are barred,
        and so is a second use of any word for which `once` (V) is True. Each word must beat
        END by `cost`, in log probability, so a caption stops before it has to guess.
        """
        if not 1 <= beam <= 100:
            raise ValueError(f"beam must be from 1 to 100, not {beam}.")
        regions, vocabulary = len(codes), self.output.out_features
        state, totals = self.begin(codes), torch.zeros(regions, 1, device=codes.device)
        words = torch.zeros(regions, 0, dtype=torch.long, device=codes.device)
        only_end = torch.full((vocabulary,), -torch.inf, device=codes.device)
        only_end[END] = 0
        for place in range(max_words if regions else 0):
            scores = self.next_word(state)
            if cost:
                scores[:, END + 1 :] -= cost
            scores[:, UNKNOWN] = -torch.inf
            if once is not None:
                scores.scatter_add_(1, words, torch.where(once[words], -torch.inf, 0))
            if place:  # a finished caption stays as it is, at no further cost
                torch.where(words[:, -1:] == END, only_end, scores, out=scores)
            else:
                scores[:, END] = -torch.inf
            width = totals.shape[1]
            options = scores.add_(totals.view(-1, 1)).view(regions, -1)
            totals, best = options.topk(min(beam, options.shape[1]))
            first = width * torch.arange(regions, device=codes.device)[:, None]
            parent, word = (first + best // vocabulary).flatten(), (best % vocabulary).flatten()
            words = torch.cat([words[parent], word[:, None]], dim=1)
            if place and not word.view(regions, -1)[:, 0].any():  # the rest can only get worse
                break
            state = self.advance(word, state.take(parent))
        words = words[:: totals.shape[1]]
        return words, totals[:, 0] + cost * (words != END).sum(1)
