"""How a checkpoint stores each of its weights, read from where vLLM and SGLang read it."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from autotune.errors import InputError
from autotune.files import read_text
from autotune.inputs.model_weights import ModelConfig, Weight
from autotune.yaml_files import errors_located

USUAL_GROUP_SIZE = 128
MAX_SIDE_FILE_BYTES = 2**25

_SIDE_FILES = {"hf_quant_config": "modelopt", "quantize_config": "gptq", "quant_config": "awq"}
"""The files beside a config that may stand in for its `quantization_config`, and their methods."""
_EXCLUDING = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")


@dataclass(frozen=True)
class Scheme:
    """How a projection's weights are stored."""

    weights: str
    """`fp8`, `int8`, `int4`, `mxfp4`, or the name of any other method."""
    quantises_inputs: bool = True
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale."""
    is_per_channel: bool = False
    group_size: int | None = None
    """How many integer weights along a row share a scale."""
    has_zero_points: bool = False


_MODELOPT = {
    "fp8_per_channel_per_token": Scheme("fp8", is_per_channel=True),
    "fp8_pb_wo": Scheme("fp8", block=(128, 128)),
}
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _CompressedTensors(Struct):
    """How compressed-tensors describes weights or activations."""

    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    symmetric: bool = True


class _CompressedGroup(Struct):
    targets: list[str] = []
    weights: _CompressedTensors | None = None
    input_activations: _CompressedTensors | None = None


class _QuarkTensors(Struct):
    dtype: str = ""
    qscheme: str | None = None
    block_size: tuple[_Size, _Size] | None = None


class _Quark(Struct):
    weight: _QuarkTensors
    input_tensors: _QuarkTensors | None = None


class _Settings(Struct):
    quant_method: str = ""
    quant_algo: str | None = None
    bits: int | None = None
    group_size: int | None = None
    sym: bool = True
    weight_block_size: tuple[_Size, _Size] | None = None
    config_groups: dict[str, _CompressedGroup] | None = None
    global_quant_config: _Quark | None = None
    layer_quant_config: dict[str, _Quark] | None = None
    quantized_layers: dict[str, "_Settings"] = {}


class Quantisation:
    def __init__(self, config: ModelConfig) -> None:
        fields = _stated_for(config)
        try:
            given = msgspec.convert(fields, _Settings, strict=False)
            lists = msgspec.convert([fields.get(key) or [] for key in _EXCLUDING], list[list[str]])
            self._rules = [(_among(chain(*lists)), None), *_rules(given)]
        except (msgspec.ValidationError, re.error) as error:
            raise InputError(f"{config.path}, quantization_config: {error}") from None
        if given.quant_algo and not given.quant_method:
            raise InputError(f"{config.path}: vLLM ignores a quant_algo that has no quant_method")
        # An fp8 checkpoint may have its experts in MXFP4, as DeepSeek V4's do by default.
        usual = "fp4" if config.get("model_type") == "deepseek_v4" else None
        stated = (fields.get(key) for key in ("expert_dtype", "store_dtype"))
        experts = config.get("expert_dtype") or usual, *stated
        if given.quant_method == "fp8" and ("fp4" in experts or "mxfp4" in experts):
            self._rules.insert(1, (_among(["experts"]), Scheme("mxfp4")))

    def scheme_of(self, weight: Weight) -> Scheme | None:
        """Return None for a weight in 16 bits. It is sought by each name that checkpoints use."""
        unfused = weight.name.replace("gate_up_proj", "up_proj")
        spellings = {weight.name, unfused, unfused.replace("mlp.", "block_sparse_moe.")}
        if weight.name.endswith("experts.down_proj") and len(weight.shape) == 3:
            ends = "0.down_proj", "0.w2"
            spellings |= {name.replace("down_proj", end) for name in spellings for end in ends}
        layer = "" if weight.layer is None else f"layers.{weight.layer}."
        names = [f"{root}.{layer}{name}" for root in _ROOTS for name in spellings]
        fitting = (scheme for has, scheme in self._rules if not has or any(map(has, names)))
        return next(fitting, None)


def _stated_for(config: ModelConfig) -> Any:
    if stated := config.get("quantization_config", "compression_config"):
        return stated
    for name, method in _SIDE_FILES.items() if config.path.name == "config.json" else ():
        if (path := config.path.with_name(f"{name}.json")).is_file():
            with errors_located(path):
                fields = json.loads(read_text(path, MAX_SIDE_FILE_BYTES))
            match fields:
                case {"producer": {"name": "modelopt"}, "quantization": {**inner}}:
                    return inner | {"quant_method": method}
                case {"w_bit": bits, "q_group_size": size}:  # AutoAWQ's own spelling.
                    return fields | {"quant_method": "awq", "bits": bits, "group_size": size}
                case {**inner} if method != "modelopt":
                    return {"quant_method": method} | inner
            raise InputError(f"vLLM ignores {path}, which lacks a producer or its settings")
    return {}


def _among(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a test for modules named in whole or in part, by a glob, or by a regex after `re:`."""
    plain, expressions = set[str](), list[re.Pattern[str]]()
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(re.compile(pattern.removeprefix("re:")))
        elif "*" in pattern:
            expressions += (re.compile(fnmatch.translate(pattern + end)) for end in ("", ".*"))
        else:
            plain.add(pattern)

    def has(name: str) -> bool:
        parts = name.split(".")
        runs = (parts[start:end] for start, end in combinations(range(len(parts) + 1), 2))
        is_named = not plain.isdisjoint(map(".".join, runs))
        return is_named or any(regex.match(name) for regex in expressions)

    return has


def _rules(given: _Settings) -> Iterator[tuple[Callable[[str], bool] | None, Scheme]]:
    """Yield each scheme after a test for its modules, or None for all. The first to fit applies."""
    method, layers = given.quant_method.lower(), given.quantized_layers
    if method in ("fp8", "fbgemm_fp8"):
        yield None, Scheme("fp8", True, given.weight_block_size, method == "fbgemm_fp8")
    elif layers:
        for algorithm in dict.fromkeys(layer.quant_algo for layer in layers.values()):
            names = (name for name in layers if layers[name].quant_algo == algorithm)
            yield _among(names), _modelopt(algorithm)
    elif given.quant_algo:
        yield None, _modelopt(given.quant_algo)
    elif given.config_groups:
        groups = given.config_groups.values()
        for group in sorted(groups, key=lambda group: "Linear" in group.targets):
            if group.weights:
                targets = None if "Linear" in group.targets else _among(group.targets)
                yield targets, _compressed(group.weights, group.input_activations is not None)
    elif given.global_quant_config:
        for pattern, own in (given.layer_quant_config or {}).items():
            yield _among([pattern]), _quark(own)
        yield None, _quark(given.global_quant_config)
    elif method in ("awq", "gptq", "auto-round"):
        size = given.group_size or USUAL_GROUP_SIZE  # -1 is a whole row.
        group_size, has_zeros = size if size > 0 else None, method == "awq" or not given.sym
        yield None, Scheme(f"int{given.bits or 4}", False, None, False, group_size, has_zeros)
    elif method == "mxfp4":
        yield _among(["experts"]), Scheme("mxfp4", quantises_inputs=False)
    elif method:
        yield None, Scheme(method)


def _modelopt(algorithm: str | None) -> Scheme:
    return _MODELOPT.get(name := str(algorithm).lower(), Scheme(name))


def _quark(given: _Quark) -> Scheme:
    name = {"fp4": "mxfp4", "fp8_e4m3": "fp8"}.get(given.weight.dtype, given.weight.dtype)
    is_per_channel = given.weight.qscheme == "per_channel"
    return Scheme(name, given.input_tensors is not None, given.weight.block_size, is_per_channel)


def _compressed(weights: _CompressedTensors, quantises_inputs: bool) -> Scheme:
    name = f"{'fp' if weights.type == 'float' else 'int'}{weights.num_bits}"
    if weights.type == "float" and weights.group_size:
        name = ("mx" if weights.group_size == 32 else "nv") + name
    is_grouped = weights.type == "int" and (weights.group_size or 0) > 0
    block, group_size = weights.block_structure, weights.group_size if is_grouped else None
    is_per_channel = weights.strategy == "channel"
    return Scheme(name, quantises_inputs, block, is_per_channel, group_size, not weights.symmetric)
