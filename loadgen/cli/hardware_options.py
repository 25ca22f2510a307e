"""The options of `capacity` and `simulate` that describe the node: its GPUs, model, RAM, RDMA and stack."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from loadgen.cli.model_options import (
    NODE_GPUS,
    GpuOption,
    KvDtypeOption,
    MaxModelLenOption,
    ModelOnGpu,
    ServedModelOption,
    TpSizesOption,
    WeightsOption,
    open_model_on_gpu,
)
from loadgen.profiles.engines import SGLANG, VLLM, VLLM_WITH_NIXL
from loadgen.profiles.host_memory import host_kv_gb
from loadgen.simulate.hardware import GB, GpuSplit
from loadgen.traces.trace import Trace
from router.console import stderr, with_options
from router.env_file import format_setting
from router.inputs import InputError, suggest_name
from router.profiles import DEFAULT_PROFILE, load_profile

NIXL_STACK = "vllm-nixl"
STACK_ENGINES = {NIXL_STACK: VLLM_WITH_NIXL, "vllm-mooncake": VLLM, "sglang-store": SGLANG}
"""The stacks of `router deploy`, each with its engine as it runs in a fleet that has aggregators."""

_RAM = re.compile(r"\s*(?P<size>(?:\d{1,3}(?:,\d{3})+|\d{1,9})(?:\.\d+)?)\s*(?:(?P<unit>[GT])i?B?)?\s*", re.IGNORECASE)
_RAM_HELP = "The node's RAM, such as 512 or 1.5TB. Up to half of it holds KV."
_HOST_KV_HELP = "Host memory for each worker's KV, in place of --ram; 0 for none."
_RDMA_HELP = "Whether the node has RDMA, which a KV pool needs."
_STACK_HELP = "The stack that `router deploy` will start."


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The user's node, and the ways to divide its GPUs into workers."""

    splits: list[GpuSplit]  # the smallest TP size first
    tp_given: bool
    profile: str | None = None  # its name or file. None if the profiles are estimated from `model`
    model: str | None = None  # the name or path that an engine would be given
    weights: str = ""  # the number formats that the user asked for, or empty for the checkpoint's own
    kv_dtype: str = ""
    ram_gb: int | None = None
    host_memory_given: bool = False  # by --ram, --host-kv or the profile. If not, the splits have none
    rdma: bool = False
    stack: str = NIXL_STACK

    @property
    def can_hand_off(self) -> bool:
        """Whether `router deploy` would run aggregators here. NIXL has CUDA IPC, but Mooncake needs RDMA."""
        return self.rdma or self.stack == NIXL_STACK

    def one_split_for(self, trace: Trace) -> tuple[GpuSplit, list[str]]:
        """Return the split with the smallest TP size that suits the trace, and a note on each that does not."""
        if self.tp_given and len(self.splits) > 1:
            raise InputError("give --tp once; `loadgen capacity` compares TP sizes")
        splits, notes = self.splits_for(trace)
        return splits[0], notes

    def splits_for(self, trace: Trace) -> tuple[list[GpuSplit], list[str]]:
        """Return the splits whose context is long enough for the trace, and a note on each of the others.

        If none is long enough, keep those with the longest. Keep all if the user chose the TP sizes.
        """
        if self.tp_given:
            return self.splits, []
        turns = (turn for session in trace.sessions for turn in session.turns)
        longest_turn = max(turn.input_tokens + turn.output_tokens for turn in turns)
        needed_context = min(longest_turn, max(split.profile.context for split in self.splits))
        usable = []
        notes = []
        for split in self.splits:
            context = split.profile.context
            if context >= needed_context:
                usable.append(split)
            else:
                notes.append(
                    f"TP {split.tp} is left out, since its context of {context:,} tokens is too short for the trace."
                )
        return usable, notes

    def node_lines(self, tp: int | None) -> list[str]:
        """Return the lines of node.env that describe one split's workers, as far as they are known."""
        lines = [f"GPUS_PER_WORKER={tp}"] if tp else []
        if self.model:
            lines.append(format_setting("MODEL", self.model))
            lines.append(f"WEIGHTS={self.weights}")
            lines.append(f"KV_DTYPE={self.kv_dtype}")
        return lines


def _option(flag: str, metavar: str | None, text: str, default: str | bool = True, **bounds: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=default, rich_help_panel="The node", **bounds)


def _open_hardware(
    gpus: Annotated[
        int | None, _option("--gpus", "N", "GPUs in the fleet, in place of --workers.", str(NODE_GPUS), min=1, max=1024)
    ] = None,
    workers: Annotated[
        int | None,
        _option("--workers", "N", "Workers in the fleet, aggregators included.", "from --gpus", min=1, max=1024),
    ] = None,
    ram: Annotated[str | None, _option("--ram", "GB", _RAM_HELP, default=False)] = None,
    host_kv: Annotated[int | None, _option("--host-kv", "TOKENS", _HOST_KV_HELP, default=False, min=0)] = None,
    rdma: Annotated[bool, _option("--rdma/--no-rdma", None, _RDMA_HELP)] = False,
    stack: Annotated[str, _option("--stack", "|".join(STACK_ENGINES), _STACK_HELP)] = NIXL_STACK,
    profile: Annotated[
        str | None, _option("--profile", "NAME|FILE", "The cost profile of the GPU, model and link.", DEFAULT_PROFILE)
    ] = None,
    model: ServedModelOption = None,
    gpu: GpuOption = None,
    tp: TpSizesOption = None,
    weights: WeightsOption = None,
    kv_dtype: KvDtypeOption = None,
    max_model_len: MaxModelLenOption = None,
) -> Hardware:
    """Check that the options go together, and return the hardware that they describe."""
    tp_sizes = sorted(set(tp or ()))
    stack = stack.lower()
    if stack not in STACK_ENGINES:
        raise InputError(f"--stack: no stack {stack!r}; {suggest_name(stack, STACK_ENGINES)}")
    if workers and gpus:
        raise InputError("give --workers or --gpus, not both")
    if ram is not None and host_kv is not None:
        raise InputError("give --ram or --host-kv, not both")
    if len(tp_sizes) > 1 and (workers or not model):
        raise InputError("TP sizes are compared on the same GPUs: give --model, and --gpus in place of --workers")

    if model:
        if profile:
            raise InputError("give --profile or --model, not both")
        served = open_model_on_gpu(model, gpu, weights, kv_dtype, max_model_len, STACK_ENGINES[stack].name)
        hardware = Hardware(
            splits=_splits_of_model(served, workers, gpus, tp_sizes),
            tp_given=bool(tp_sizes),
            model=_model_for_engine(model),
            weights=served.model.weights if weights else "",
            kv_dtype=served.model.kv if kv_dtype else "",
        )
    else:
        if gpu or weights or kv_dtype or max_model_len:
            raise InputError("--gpu, --weights, --kv-dtype and --max-model-len describe a model: give --model too")
        profile = profile or DEFAULT_PROFILE
        split = _split_of_profile(profile, workers, gpus, tp_sizes[0] if tp_sizes else None)
        hardware = Hardware(splits=[split], tp_given=bool(tp_sizes), profile=profile)

    hardware = replace(hardware, rdma=rdma, stack=stack)
    if ram is not None:
        return _with_ram(hardware, _parse_ram_gb(ram))
    if host_kv is not None:
        return _with_host_tokens(hardware, host_kv)
    return replace(hardware, host_memory_given=hardware.splits[0].profile.host_kv_tokens > 0)


takes_hardware = with_options(_open_hardware)
"""Gives a command these options, and the hardware as an argument."""


def _parse_ram_gb(text: str) -> int:
    match = _RAM.fullmatch(text)
    if not match:
        raise InputError(f"--ram {text!r}: expected a size in GB or TB, such as 512 or 1.5TB")
    size_gb = float(match["size"].replace(",", ""))
    if match["unit"] in ("T", "t"):
        size_gb *= 1024
    return int(size_gb)


def _with_ram(hardware: Hardware, ram_gb: int) -> Hardware:
    """Give the workers their share of the RAM, or none where that is too small to help."""
    splits = []
    for split in hardware.splits:
        share_bytes = host_kv_gb(ram_gb, gpus=split.workers * (split.tp or 1)) * GB
        splits.append(split.with_host_memory(share_bytes if share_bytes > split.gpu_kv_bytes else 0))
    if not any(split.profile.host_kv_tokens for split in splits):
        stderr.print(f"{ram_gb:,} GB of RAM would hold less KV than the GPUs do, so it is not used.", soft_wrap=True)
    return replace(hardware, splits=splits, ram_gb=ram_gb, host_memory_given=True)


def _with_host_tokens(hardware: Hardware, tokens: int) -> Hardware:
    """Give a worker of the first split this much host memory, and the other splits as many bytes for each GPU."""
    token_bytes = hardware.splits[0].token_bytes_per_gpu
    gpu_kv_tokens = round(max(split.gpu_kv_bytes for split in hardware.splits) / token_bytes)
    if 0 < tokens <= gpu_kv_tokens:
        raise InputError(
            f"host memory holds a copy of the GPU's KV too, so give --host-kv over {gpu_kv_tokens:,}, or 0"
        )
    splits = [split.with_host_memory(tokens * token_bytes) for split in hardware.splits]
    return replace(hardware, splits=splits, host_memory_given=True)


def _split_of_profile(profile: str, workers: int | None, gpus: int | None, tp: int | None) -> GpuSplit:
    if tp is None and profile == DEFAULT_PROFILE:
        tp = 1
    if gpus and not tp:
        raise InputError("a profile does not say how many GPUs a worker has: give --tp with --gpus")
    return GpuSplit(load_profile(profile), workers or _count_workers(gpus, tp or 1), tp)


def _splits_of_model(served: ModelOnGpu, workers: int | None, gpus: int | None, tp_sizes: list[int]) -> list[GpuSplit]:
    """Return a split for each TP size. The default is every size that fits or, for a set of workers, the smallest."""
    if not tp_sizes:
        fitting = served.tp_sizes(gpus or NODE_GPUS)
        tp_sizes = fitting[:1] if workers else fitting
    return [_split_of_model(served, workers or _count_workers(gpus, tp), tp) for tp in tp_sizes]


def _split_of_model(served: ModelOnGpu, workers: int, tp: int) -> GpuSplit:
    """Return a split whose context fits with or without NIXL, so that every layout serves the same requests."""
    profile = served.profile(tp)
    if served.model.engine is not VLLM_WITH_NIXL:
        return GpuSplit(profile, workers, tp)
    kv_tokens_without_nixl = served.model._replace(engine=VLLM).kv_tokens(served.gpu, tp)
    without_nixl = profile.model_copy(update={"kv_tokens": kv_tokens_without_nixl})
    return GpuSplit(without_nixl, workers, tp, nixl_kv_tokens=profile.kv_tokens)


def _count_workers(gpus: int | None, tp: int) -> int:
    gpus = gpus or NODE_GPUS
    if gpus % tp:
        raise InputError(f"--tp {tp} does not divide {gpus} GPUs: change it, or --gpus")
    return gpus // tp


def _model_for_engine(model: str) -> str:
    """Return the absolute path of a local model's folder, or else the Hugging Face name as it is."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    folder = path.parent if path.is_file() else path
    return str(folder.absolute())
