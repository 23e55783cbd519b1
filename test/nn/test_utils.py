"""`nn.utils` against PyTorch."""

import pytest
from support.against_torch import check, table

SEQUENCES = table("""
R.pad_sequence([a, w, a[:0]]), R.pad_sequence([v, v[:2]], True, -1, "left"), R.pad_sequence([rows, labels], True, 9.0)
p = R.pack_sequence([a, w, b[:1]], False); *p, *R.pad_packed_sequence(p, True, 2.0, 9)
p = R.pack_padded_sequence(d, T.tensor([4, 2]), True); p[:2], R.pad_packed_sequence(p.to(T.float64))
""")
WRONG = table("""
R.pad_sequence([])    R.pad_sequence([a, col.T])    R.pad_sequence([a], padding_side="both")    R.pack_sequence([a, w])
R.pack_padded_sequence(c, [2, 1])    R.pack_padded_sequence(c, [2, 1, 0])
R.pad_packed_sequence(R.pack_sequence([a]), total_length=2)
""")


@pytest.mark.parametrize("snippet", SEQUENCES)
def test_sequences(device, reference, snippet):
    assert check(reference, f"R = T.nn.utils.rnn; {snippet}")


@pytest.mark.parametrize("snippet", WRONG)
def test_wrong_sequences(torch, snippet):
    assert not check(torch, f"R = T.nn.utils.rnn; {snippet}")
