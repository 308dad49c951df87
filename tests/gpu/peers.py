#!/usr/bin/env python3
"""Checks and times PyTorch's attention on the workloads, and prints a line of JSON for each result.

The peers get contiguous keys, never pages. Building a block mask and compiling are not timed.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from workloads import CAP, Workload, workloads

Attention = Callable[[], torch.Tensor]


def sdpa(backend: SDPBackend, work: Workload, q, k, v) -> Attention | None:
    if work.kind not in ("dense", "causal", "decode"):
        return None

    def attend() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, is_causal=work.kind == "causal", enable_gqa=q.shape[1] != k.shape[1]
            )

    return attend


def mask_of(work: Workload, device: torch.device) -> Callable | None:
    """As a user of FlexAttention would write it."""
    match work.kind:
        case "causal" | "softcap":
            return lambda b, h, i, j: j <= i
        case "window":
            width = work.window
            return lambda b, h, i, j: (j <= i) & (i - j < width)
        case "documents":
            doc = torch.tensor(work.documents(), device=device)
            return lambda b, h, i, j: (j <= i) & (doc[b, i] == doc[b, j])
        case "mixed":
            first, end = (torch.tensor(x[0], device=device).int() for x in work.ranges())
            return lambda b, h, i, j: (first[i] <= j) & (j < end[i])
    return None


def flex(work: Workload, q, k, v) -> Attention:
    options = {"enable_gqa": q.shape[1] != k.shape[1]}
    if mask := mask_of(work, q.device):
        extents = len(q), None, q.shape[2], k.shape[2]
        options["block_mask"] = create_block_mask(mask, *extents, device=q.device)
    if work.kind == "softcap":
        options["score_mod"] = lambda s, b, h, i, j: CAP * torch.tanh(s / CAP)
    # After a few shapes it would stop compiling, and run a slow fallback.
    torch.compiler.reset()
    backend = "inductor" if q.is_cuda else "eager"
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True, backend=backend)
    return lambda: compiled(q, k, v, **options)


PEERS = {
    "SDPA flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlexAttention": flex,
}


def median_ms(attend: Attention, runs: int) -> float:
    """The runs queue up behind other work, so that Python's own time is not counted."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    ballast = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    for _ in range(runs):
        attend()
    for _ in range(runs):
        ballast.zero_()
    attend()
    events[0].record()
    for event in events[1:]:
        attend()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[n].elapsed_time(events[n + 1]) for n in range(runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", help="only the workloads of this kind")
    parser.add_argument("--runs", type=int, default=0, help="how many are timed")
    parser.add_argument("--rehearse", action="store_true", help="small shapes, on the CPU")
    args = parser.parse_args()
    device = "cpu" if args.rehearse else "cuda"
    for work in workloads(args.rehearse):
        if args.kind not in (None, work.kind):
            continue
        operands = [torch.from_numpy(x).to(device).contiguous() for x in work.operands()]
        for peer, prepare in PEERS.items():
            line = {"workload": work.name, "peer": peer, "torch": torch.__version__}
            try:
                if not (attend := prepare(work, *operands)):
                    continue
                work.check(attend().cpu().numpy())
                line["ms"] = median_ms(attend, args.runs) if args.runs else None
            except Exception as error:  # noqa: BLE001 - One peer's refusal must not end the rest.
                line["error"] = f"{type(error).__name__}: {error}"[:300]
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
