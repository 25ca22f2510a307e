"""Finds a checkpoint's number formats from its `quantization_config`: the main one, and that of each part.

A checkpoint seldom quantizes all its weights alike. Its config lists the modules that were left out, or gives each
module's format. We know only how many weights each part has, so we ask the lists about the usual names of its modules.
"""

from __future__ import annotations

import fnmatch
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from loadgen.profiles import EstimateError

Mix = dict[str, float]
"""The share of some weights that is in each number format."""

UNQUANTIZED = "bf16"

# What shows each number format in a `quantization_config` that is written as JSON. The first match counts.
_WEIGHT_FORMAT_PATTERNS = {
    "fp4": r'fp4|"num_bits": 4,[^}]*"type": "float"',
    "int4": r'bits": 4|w4a|"load_in_4bit": true',
    "fp8": r'fp8|bits": 8|"load_in_8bit": true',
}
# Each quantizing tool has its own key for the modules that it left out.
_LEFT_OUT_KEYS = (
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_KV_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
# These give formats module by module, in ways that we do not read.
_UNREAD_KEYS = ("dynamic", "extra_config", "layer_quant_config", "modules_in_block_to_quantize", "modules_to_convert")

_LAYERS = "model.layers."
_OTHER_NAMES_OF_LAYERS = re.compile(r"^((model|language_model|backbone|transformer)\.)*layers\.")


class Part(NamedTuple):
    """Weights that a checkpoint may quantize differently from the rest, such as the attention of all layers."""

    weights: int
    layers: int  # how many layers have this part
    among_layers: range  # the indexes that those can have
    blocks: Sequence[str]  # what model families call it
    modules: Sequence[tuple[float, Sequence[str]]]  # for each of its matrices: its share of the weights, and its names


ATTENTION_MODULES = ((0.5, ("q_proj", "q_b_proj", "qkv_proj")), (0.5, ("o_proj",)))
LINEAR_MODULES = ((0.75, ("in_proj", "in_proj_qkv", "in_proj_qkvz")), (0.25, ("out_proj",)))
FEED_FORWARD_MODULES = ((2 / 3, ("up_proj", "gate_up_proj", "w3")), (1 / 3, ("down_proj", "w2")))


class Quantization:
    """A checkpoint's `quantization_config`."""

    def __init__(self, section: Any) -> None:
        fields: dict[str, Any] = section if isinstance(section, dict) else {}
        has_quantized_kv = any(map(fields.get, _KV_KEYS))
        self.kv_format = "fp8" if has_quantized_kv else UNQUANTIZED
        self.weight_format = _weight_format(fields) if fields else UNQUANTIZED  # None for one that we do not know

        self.unread_keys = [key for key in _UNREAD_KEYS if fields.get(key)]
        for key in _KV_KEYS:
            if _weight_format({"scheme": fields.get(key)}) in ("fp4", "int4"):  # the estimate has no 4-bit KV
                self.unread_keys.append(key)
        left_out = [name for key in _LEFT_OUT_KEYS for name in _names(fields.get(key))]
        quantized = _names_by_format(fields)
        self.names_modules = bool(left_out or quantized)
        # Where the quantized modules are listed, the others are not quantized.
        self._default_format = UNQUANTIZED if quantized else self.weight_format or UNQUANTIZED
        self._lists = [(UNQUANTIZED, _ModuleList(left_out))]
        for number_format, names in quantized.items():
            self._lists.append((number_format, _ModuleList(names)))

    def mix(self, parts: Iterable[Part]) -> Mix:
        """Return the formats of these parts, taken together."""
        weights: dict[str, float] = {}
        for part in parts:
            if not part.weights:
                continue
            for share, names in part.modules:
                for number_format, layers in self._layers_by_format(part, names).items():
                    added = part.weights * share * layers / part.layers
                    weights[number_format] = weights.get(number_format, 0) + added
        total = sum(weights.values())
        return {number_format: count / total for number_format, count in weights.items() if count}

    def _layers_by_format(self, part: Part, module_names: Sequence[str]) -> dict[str, int]:
        """Return in how many of a part's layers one of its matrices has each format."""
        listed: Counter[str] = Counter()
        for layer in part.among_layers:
            paths = [f"{_LAYERS}{layer}.{block}.{name}" for block, name in product(part.blocks, module_names)]
            for number_format, modules in self._lists:
                if any(map(modules.covers, paths)):
                    listed[number_format] += 1
                    break
        # A wildcard also covers layers that do not have this part.
        layers_by_format: Counter[str] = Counter()
        for number_format, layers in listed.items():
            layers_by_format[number_format] = min(layers, part.layers - layers_by_format.total())
        layers_by_format[self._default_format] += part.layers - layers_by_format.total()
        return layers_by_format


class _ModuleList:
    """Names of modules as quantizing tools write them: whole or in part, with wildcards, or as `re:` and a regex."""

    def __init__(self, names: Iterable[str]) -> None:
        self._plain: set[str] = set()
        wildcards = []
        self._regexes = []
        for name in names:
            if name.startswith("re:"):
                self._regexes.append(_compile(name.removeprefix("re:")))
                continue
            usual_name = _OTHER_NAMES_OF_LAYERS.sub(_LAYERS, name)
            if "*" in usual_name:
                wildcards += [fnmatch.translate(usual_name), fnmatch.translate(usual_name + ".*")]
            else:
                self._plain.add(usual_name.strip("."))
        self._wildcards = re.compile("|".join(wildcards)) if wildcards else None

    def covers(self, path: str) -> bool:
        """Return whether the list names this module, or one that it is a part of."""
        steps = path.split(".")
        runs = (".".join(steps[start:end]) for start in range(len(steps)) for end in range(start + 1, len(steps) + 1))
        if not self._plain.isdisjoint(runs):
            return True
        if self._wildcards and self._wildcards.match(path):
            return True
        spellings = (path, f"language_model.{path}", path.replace("model.", "model.language_model.", 1))
        return any(regex.match(spelling) for regex in self._regexes for spelling in spellings)


def _compile(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except re.error as error:
        raise EstimateError(f"its quantization_config has the pattern {regex!r}, which is not valid: {error}") from None


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []


def _names_by_format(fields: dict[str, Any]) -> dict[str, list[str]]:
    """Return the quantized modules of each format, if the config lists them."""
    schemes: list[tuple[list[str], Any]] = []
    if isinstance(fields.get("quantized_layers"), dict):
        schemes = [([name], scheme) for name, scheme in fields["quantized_layers"].items()]
    elif isinstance(fields.get("config_groups"), dict):
        groups = [group for group in fields["config_groups"].values() if isinstance(group, dict)]
        schemes = [(_names(group.get("targets")), group.get("weights")) for group in groups]
    if not any(name != "Linear" for names, _ in schemes for name in names):
        return {}

    names_by_format: dict[str, list[str]] = {}
    # `Linear` stands for every matrix, so it has to be asked last.
    for names, scheme in sorted(schemes, key=lambda pair: "Linear" in pair[0]):
        number_format = _weight_format({"scheme": scheme}) or UNQUANTIZED
        names_by_format.setdefault(number_format, []).extend("*" if name == "Linear" else name for name in names)
    return names_by_format


def _weight_format(fields: dict[str, Any]) -> str | None:
    """Return the narrowest format that the fields speak of. Each tool has its own keys, so this searches their text."""
    # bitsandbytes writes its 4-bit settings (`bnb_`) into 8-bit checkpoints too.
    about_weights = {key: value for key, value in fields.items() if value and not key.startswith(("kv_cache", "bnb_"))}
    # The pattern for fp4 looks within one object, so an empty object inside that one must not seem to close it.
    text = json.dumps(about_weights, sort_keys=True).replace("{}", "null").lower()
    return next((name for name, pattern in _WEIGHT_FORMAT_PATTERNS.items() if re.search(pattern, text)), None)
