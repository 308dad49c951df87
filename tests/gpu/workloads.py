"""What is timed: programs, their inputs, and a float64 answer for a sample of their rows."""

import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "conformance"))

import numpy as np
import suite
from tensorfile import Tensors

DIM, PAGE, CAP, SAMPLED_ROWS = 128, 16, 50.0, 48
OPTIONS = {
    "dense": "",
    "causal": "mask = causal",
    "window": "mask = |i, j| window(i, j, WINDOW - 1, 0)",
    "softcap": f"mask = causal, score = |s| {CAP} * tanh(s / {CAP})",
    "documents": "mask = |b, h, i, j| causal(i, j) && doc[b, i] == doc[b, j]",
}


@functools.cache
def _noise(seed: int) -> np.ndarray:
    # The length is prime, so no two rows of a tensor that repeats it are equal.
    return np.random.default_rng(seed).standard_normal(1_048_573, np.float32).astype(np.float16)


def noise(seed: int, *shape: int) -> np.ndarray:
    return np.resize(_noise(seed), shape)


class Workload:
    """Each query sees one range of keys, which is all that the reference needs to know.

    `operands` and `ranges` describe it as one dense `bhsd` attention, for the reference and the
    peers. `source` and `inputs` are what attnc gets; workloads of one `file` share their inputs.
    """

    kind: str
    name: str
    file: str
    heads: int

    def flops(self) -> int:
        first, end = self.ranges()
        return int((end - first).sum()) * self.heads * 4 * DIM

    def check(self, output: np.ndarray) -> float:
        """Judges a `bhsd` result: every element is finite, and the sampled rows are right."""
        if not np.isfinite(output).all():
            raise suite.Failure("the result is not finite")
        (q, k, v), (first, end) = self.operands(), self.ranges()
        rows = np.random.default_rng(0).integers(q.shape[:3], size=(SAMPLED_ROWS, 3))
        rows[:2] = [0, 0, 0], np.subtract(q.shape[:3], 1)
        wanted = []
        for b, h, i in rows:
            seen = b, h * k.shape[1] // self.heads, slice(first[b, i], end[b, i])
            scores = k[seen].astype(np.float64) @ q[b, h, i].astype(np.float64) / math.sqrt(DIM)
            if self.kind == "softcap":
                scores = CAP * np.tanh(scores / CAP)
            weights = np.exp(scores - scores.max())
            wanted.append(weights @ v[seen].astype(np.float64) / weights.sum())
        return suite.compare("sample", output[tuple(rows.T)], np.array(wanted), "f16")


@dataclass
class Prefill(Workload):
    kind: str
    batch: int
    length: int
    heads: int
    window: int

    def __post_init__(self) -> None:
        self.name, self.file = f"{self.kind} {self.length}", f"prefill{self.length}"

    def source(self) -> str:
        operand = f"f16[B, {self.heads}, N, {DIM}]"
        return f"""{f"const WINDOW = {self.window};" * (self.kind == "window")}
program main(in q: {operand}, in k: {operand}, in v: {operand},
             {"in doc: i32[B, N]," * (self.kind == "documents")} out o: {operand}) {{
    o = attention(q, k, v, {OPTIONS[self.kind]});
}}
"""

    def documents(self) -> np.ndarray:
        """Six in each sequence, on average, at arbitrary places."""
        starts = np.random.default_rng(0).random((self.batch, self.length)) < 5 / self.length
        return starts.cumsum(1).astype(np.int32)

    def operands(self) -> list[np.ndarray]:
        return [noise(seed, self.batch, self.heads, self.length, DIM) for seed in range(3)]

    def inputs(self) -> Tensors:
        return dict(zip("qkv", self.operands())) | {"doc": self.documents()}

    def ranges(self) -> list[np.ndarray]:
        i = np.tile(np.arange(self.length), (self.batch, 1))
        first = {
            "window": np.maximum(i + 1 - self.window, 0),
            "documents": np.array([np.searchsorted(doc, doc) for doc in self.documents()]),
        }
        return [first.get(self.kind, 0 * i), 0 * i + self.length if self.kind == "dense" else i + 1]

    def as_dense(self, output: np.ndarray) -> np.ndarray:
        return output


@dataclass
class Serving(Workload):
    """Packed queries on shuffled pages. `decode` has one query and one length for all sequences."""

    kind: str
    queries: list[int]
    lengths: list[int]
    heads: int

    def __post_init__(self) -> None:
        self.name = f"paged {self.kind} {len(self.lengths)} x {max(self.lengths)}"
        self.file = self.name.replace(" ", "")
        self.batch = len(self.lengths) if self.kind == "decode" else 1

    def source(self) -> str:
        rows, pool = f"f16[T, {self.heads}, {DIM}]", f"f16[G, {PAGE}, {self.heads // 4}, {DIM}]"
        return f"""
program main(in q: {rows}, in k: {pool}, in v: {pool},
             in offsets: i32[B + 1], in len: i32[B], in table: i32[B, W], out o: {rows}) {{
    o = attention(q, k, v, layout = bshd, q_offsets = offsets, pages = table, kv_len = len,
        mask = causal);
}}
"""

    def packed(self) -> list[np.ndarray]:
        keys = [noise(seed, sum(self.lengths), self.heads // 4, DIM) for seed in (1, 2)]
        return [noise(0, sum(self.queries), self.heads, DIM), *keys]

    def operands(self) -> list[np.ndarray]:
        return [self.as_dense(tensor) for tensor in self.packed()]

    def inputs(self) -> Tensors:
        (q, *keys), counts = self.packed(), np.array(self.lengths) // PAGE
        places = np.random.default_rng(0).permutation(counts.sum())
        table = np.full((len(counts), counts.max()), -1, np.int32)
        table[np.arange(counts.max()) < counts[:, None]] = places
        k, v = (t.reshape(-1, PAGE, *t.shape[1:])[np.argsort(places)] for t in keys)
        offsets, lengths = np.cumsum([0, *self.queries], dtype=np.int32), np.int32(self.lengths)
        return {"q": q, "k": k, "v": v, "offsets": offsets, "len": lengths, "table": table}

    def ranges(self) -> list[np.ndarray]:
        if self.kind == "decode":
            return [np.zeros((self.batch, 1), int), np.array(self.lengths)[:, None]]
        ends = np.cumsum(self.lengths)
        last = [np.arange(end - count, end) for end, count in zip(ends, self.queries)]
        return [np.repeat(ends - self.lengths, self.queries)[None], np.concatenate(last)[None] + 1]

    def cache_bytes(self) -> int:
        return sum(self.lengths) * (self.heads // 4) * DIM * 2 * 2

    def as_dense(self, output: np.ndarray) -> np.ndarray:
        return output.reshape(self.batch, -1, *output.shape[1:]).swapaxes(1, 2)


def workloads(small: bool) -> list[Workload]:
    """The most telling come first, in case time runs out. The interpreter needs `small` ones."""
    if small:
        return [
            *(Prefill(kind, 2, 256, 1, 64) for kind in OPTIONS),
            Serving("decode", [1] * 2, [256] * 2, 8),
            Serving("mixed", [40, 1, 1], [64, 256, 48], 4),
        ]

    def prefill(*lengths: int) -> list[Workload]:
        return [Prefill(kind, 16384 // n, n, 16, 1024) for n in lengths for kind in OPTIONS]

    return [
        *prefill(8192),
        Serving("decode", [1] * 32, [4096] * 32, 32),
        Serving("decode", [1], [65536], 32),
        Serving("mixed", [1024, 512] + [1] * 30, [4096, 512, *range(512, 8192, 256)], 32),
        *prefill(2048, 16384, 1024, 4096),
    ]
