"""The GPUs that a profile can be estimated for. Figures are the makers' own, without sparsity."""

from __future__ import annotations

import re
from typing import NamedTuple

from loadgen.profiles import EstimateError


class Gpu(NamedTuple):
    name: str
    memory_gib: float
    memory_gb_per_s: float
    link_gb_per_s: float  # to another GPU of the node, one way
    tflops: dict[str, float]  # by number format; weights in any other are multiplied as bf16
    compute_share: float | None = None  # of the peak, where it is known to differ from the usual


GPUS = (
    Gpu("A100-40GB", 40, 1555, 300, {"bf16": 312}),
    Gpu("A100-80GB", 80, 2039, 300, {"bf16": 312}),
    Gpu("L40S", 45, 864, 32, {"bf16": 362, "fp8": 733}),
    Gpu("RTX-PRO-6000", 95, 1597, 64, {"bf16": 468, "fp8": 936, "fp4": 1871}),
    # An H20 has few cores for its memory and power, and the default profile's prefills show them nearly full.
    Gpu("H20", 95, 4000, 450, {"bf16": 148, "fp8": 296}, compute_share=0.88),
    Gpu("H20-3e", 140, 4800, 450, {"bf16": 148, "fp8": 296}, compute_share=0.88),
    Gpu("H100", 79.6, 3350, 450, {"bf16": 989, "fp8": 1979}),
    Gpu("H100-PCIe", 79.6, 2000, 64, {"bf16": 756, "fp8": 1513}),
    Gpu("H100-NVL", 93.6, 3900, 64, {"bf16": 835, "fp8": 1670}),
    Gpu("H800", 79.6, 3350, 200, {"bf16": 989, "fp8": 1979}),
    Gpu("H200", 140, 4800, 450, {"bf16": 989, "fp8": 1979}),
    Gpu("B200", 179, 7700, 900, {"bf16": 2250, "fp8": 4500, "fp4": 9000}),
    Gpu("B300", 268, 7700, 900, {"bf16": 2250, "fp8": 4500, "fp4": 14000}),
    Gpu("GB200", 185, 8000, 900, {"bf16": 2500, "fp8": 5000, "fp4": 10000}),
)
GPU_NAMES = ", ".join(gpu.name for gpu in GPUS)


def find_gpu(name: str) -> Gpu:
    """Takes a name as people type it, or as nvidia-smi prints it: `h100_sxm`, `NVIDIA A100-SXM4-80GB`."""
    words = _words(name)
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    if words == {"a100"}:
        raise EstimateError("an A100 has 40 or 80 GB: name A100-40GB or A100-80GB")
    if not matches:
        raise EstimateError(f"no figures for the GPU {name!r}; choose from {GPU_NAMES}, or use `loadgen calibrate`")
    found = max(matches, key=lambda gpu: len(gpu.name))
    if not (sizes := [int(word[:-2]) for word in words if re.fullmatch(r"\d+gb", word)]):
        return found
    kin = [gpu for gpu in GPUS if gpu.name.split("-")[0] == found.name.split("-")[0]]
    for gpu in found, *kin:  # the H20 of 141 GB is the H20-3e
        if abs(gpu.memory_gib / max(*sizes, 1) - 1) < 0.1:
            return gpu
    raise EstimateError(f"no figures for a {found.name} of {max(sizes)} GB; choose from {GPU_NAMES}")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+(?:gb|e|s(?!x))?|[a-z]+", re.sub(r"(?<=\d) ?gb?\b", "gb", name.lower())))
