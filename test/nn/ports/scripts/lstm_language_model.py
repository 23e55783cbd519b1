"""Trains an LSTM language model by truncated backpropagation through time, and samples from it."""

import argparse
import math

import torch
import torch.nn as nn
import torch.nn.functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--device")
parser.add_argument("--model", default="LSTM")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

torch.manual_seed(1111)
fallback = "mps" if torch.backends.mps.is_available() else "cpu"
device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else fallback))
batch_size, span, rate = 3, 4, 4.0

lines = ["the cat sat on the mat", "the dog sat on the log", "a cat saw a dog"] * 2
words = sorted({word for line in lines for word in line.split()} | {"<eos>"})
corpus = torch.cat(
    [torch.tensor([words.index(w) for w in [*line.split(), "<eos>"]]).type(torch.int64) for line in lines]
)
data = corpus.narrow(0, 0, corpus.size(0) // batch_size * batch_size).view(batch_size, -1).t().contiguous().to(device)


class LanguageModel(nn.Module):
    def __init__(self, kind, vocabulary, width, layers, dropout):
        super().__init__()
        self.kind, self.width, self.layers = kind, width, layers
        self.drop, self.encoder = nn.Dropout(dropout), nn.Embedding(vocabulary, width)
        self.rnn = getattr(nn, kind)(width, width, layers, dropout=dropout)
        self.decoder = nn.Linear(width, vocabulary)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.5, 0.5)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, ids, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(ids)), hidden)
        return F.log_softmax(self.decoder(self.drop(output)).view(-1, self.decoder.out_features), dim=1), hidden

    def first_state(self, batch):
        weight, shape = next(self.parameters()).data, (self.layers, batch, self.width)
        return (weight.new_zeros(shape), weight.new(*shape).zero_()) if self.kind == "LSTM" else weight.new_zeros(shape)


def detached(hidden):
    return hidden.detach() if isinstance(hidden, torch.Tensor) else tuple(detached(part) for part in hidden)


def batches():
    for start in range(0, data.size(0) - 1, span):
        length = min(span, len(data) - 1 - start)
        yield data[start : start + length], data[start + 1 : start + 1 + length].view(-1)


model = LanguageModel(args.model, len(words), 8, 2, 0.1).to(device)
criterion = nn.NLLLoss()

for epoch in range(args.epochs):
    model.train()
    hidden = model.first_state(batch_size)
    for ids, targets in batches():
        model.zero_grad()
        output, hidden = model(ids, detached(hidden))
        loss = criterion(output, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-rate)
        print(f"epoch {epoch} | loss {loss.item():.5f} | perplexity {math.exp(loss.item()):.4f}")
    with open("model.pt", "wb") as file:
        torch.save(model.state_dict(), file)

with open("model.pt", "rb") as file:
    model.load_state_dict(torch.load(file, map_location=device))
model.rnn.flatten_parameters()
model.eval()
hidden, word = model.first_state(1), torch.randint(len(words), (1, 1), dtype=torch.long).to(device)
with torch.no_grad():
    for _ in range(4):
        output, hidden = model(word, hidden)
        chosen = torch.multinomial(output.squeeze().div(0.7).exp().cpu(), 1)[0]
        word.fill_(chosen)
        print(words[chosen])
