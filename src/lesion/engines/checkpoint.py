"""A model on the Hub or in a folder: its configuration, tokenizer, shape and weights."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import errors as hub_errors
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from lesion.core.errors import LesionError, first_line
from lesion.core.hashing import digest
from lesion.engines.quiet import quiet
from lesion.engines.weights.inventory import Inventory, misshapen, require_finite, require_present
from lesion.engines.weights.quantization import Quantization
from lesion.engines.weights.stored import list_tensors
from lesion.engines.weights.unpacking import unpacked
from lesion.routing.settings import configs_within, plain_outputs
from lesion.routing.sites import Routers, find_routers, is_other_modality

WEIGHT_INDEX = "model.safetensors.index.json"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
MOVED = "If the model has moved, name its new place with `model` in the study, or with --model."


class Checkpoint:
    def __init__(self, name: str, revision: str = "main", dtype: str | None = None, remote_code: bool = False) -> None:
        self.name, self.local = name, Path(name).is_dir()
        self.commit: str | None = None
        self.remote_code = remote_code
        if not self.local and not HUB_ID.fullmatch(name):
            raise LesionError(f"Cannot load model {name}: there is no such folder. {MOVED}")
        with self.explained():
            config_file = cached_file(name, "config.json", revision=revision)
            if config_file and not self.local:
                self.commit = Path(config_file).parent.name
            if self._file("adapter_config.json"):
                raise LesionError(
                    f"{name} holds a PEFT adapter, which a study does not apply. Save `model.merge_and_unload()` and "
                    "its tokenizer to a new folder, and name that."
                )
            if config_file is None:
                raise LesionError(f"{name} has no config.json. Name a folder that save_pretrained wrote.")
            self.config = transformers.AutoConfig.from_pretrained(name, **self.source)
            self.scheme = self._read_quantization()
        stored = self.config.dtype or self.config.get_text_config().dtype or torch.float32
        default = torch.bfloat16 if "fp4" in (self.quantization or "").lower() else stored
        self.dtype: torch.dtype = getattr(torch, dtype) if dtype else default

    @property
    def source(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.remote_code}

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def quantization(self) -> str | None:
        """The stored precision, such as `fp8` or `compressed-tensors nvfp4-pack-quantized W4A4`."""
        return self.scheme.label if self.scheme else None

    def quantization_on(self, engine: str) -> str | None:
        """Unpacked weights take their inputs as they come."""
        stored = self.quantization
        lost = engine == "transformers" and stored and re.search(r" W\d+A[48]\b|^modelopt (FP8|NVFP4|MX|MIXED)", stored)
        return f"{stored} (activations not quantized)" if lost else stored

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        return self.scheme.settings if self.scheme else None

    @property
    def unpacking_note(self) -> str | None:
        note = f"The weights are unpacked to {self.dtype_name}; activations and the KV cache are not quantized."
        return note if self.scheme else None

    def _read_quantization(self) -> Quantization | None:
        for holder in (self.config, self.config.get_text_config()):
            if found := getattr(holder, "quantization_config", None) or getattr(holder, "compression_config", None):
                return Quantization({"expert_dtype": getattr(holder, "expert_dtype", None)} | _unnested(found))
        file = self._file("hf_quant_config.json")
        return Quantization(_unnested(json.loads(Path(file).read_bytes()))) if file else None

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary(self) -> int:
        return len(self.outline.get_input_embeddings().weight)

    @cached_property
    def generation_config(self) -> Any:
        with self.explained():
            if self._file("generation_config.json"):
                return transformers.GenerationConfig.from_pretrained(self.name, revision=self.commit)
            stored = json.loads(Path(cached_file(self.name, "config.json", revision=self.commit)).read_bytes())
            return transformers.GenerationConfig.from_model_config(stored)

    @property
    def end_tokens(self) -> list[int]:
        """The ids at which generation ends."""
        declared = self.generation_config.eos_token_id
        ids = [*(declared if isinstance(declared, list) else [declared]), self.tokenizer.eos_token_id]
        return sorted({token for token in ids if token is not None})

    @cached_property
    def tokenizer(self) -> Any:
        with self.explained():
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self.source)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LesionError(f"{self.name} has no tokenizer files. Save the model's tokenizer into the same folder.")
        return tokenizer

    @cached_property
    def routers(self) -> Routers:
        return find_routers(self.outline)

    @cached_property
    def outline(self) -> Any:
        return self.skeleton()

    def skeleton(self) -> Any:
        """The model with real buffers and no weights."""
        with self.explained(), init_empty_weights(include_buffers=False):
            model = self._auto_class.from_config(
                self._plain_config(), dtype=self.dtype, trust_remote_code=self.remote_code
            )
        return model.eval()

    def _plain_config(self) -> Any:
        """For a model with unpacked weights that returns only its logits, and fetches no kernel from the Hub."""
        config = copy.deepcopy(self.config)
        for part in configs_within(config):
            vars(part).update(plain_outputs(part))
            vars(part).pop("quantization_config", None)
            if part._attn_implementation not in (None, "eager", "sdpa"):
                part._attn_implementation = None
            if part._experts_implementation not in (None, "eager", "grouped_mm", "batched_mm"):
                part._experts_implementation = None
        return config

    def require_unpackable(self) -> None:
        if self.scheme and not self.scheme.can_unpack:
            raise LesionError(
                f"{self.name} is quantized with {self.quantization}, in a way that lesion cannot unpack. Use its "
                'unquantized parent, or set engine = "vllm" in the study if vLLM reads it.'
            )

    @cached_property
    def inventory(self) -> Inventory:
        """Every stored tensor, used or accounted for. Reads only the files' headers, but downloads the files."""
        self.require_unpackable()
        with self.explained():
            tensors = {key: stored for file in self.weight_files() for key, stored in list_tensors(file).items()}
            return Inventory(self.name, unpacked(tensors, self.scheme), self.outline)

    def load(self, device_map: Any) -> Any:
        sources = self.inventory.sources
        with self.explained():
            model, loading = type(self.outline).from_pretrained(
                None if self.scheme else self.name,
                state_dict=sources if self.scheme else None,
                config=copy.deepcopy(self.outline.config),  # for some wrappers, only that of the text model
                dtype=self.dtype,
                device_map=device_map,
                use_safetensors=True,
                use_kernels=False,  # kernels from the Hub are remote code, and may replace a whole MoE block
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, by name
                **self.source,
            )
        self.require_complete(loading["missing_keys"])
        for name, *_ in loading["mismatched_keys"]:
            if not is_other_modality(name):
                raise misshapen(self.name, name)
        require_finite(self.name, model.named_parameters())
        model.generation_config = copy.deepcopy(self.generation_config)
        return model.eval()

    def require_complete(self, missing: list[str]) -> None:
        require_present(self.name, missing)

    def stored_bytes(self) -> int | None:
        """The size of the weights as they are stored, if that can be known without downloading them."""
        with self.explained():
            if self.local and (single := self._file("model.safetensors")):
                return Path(single).stat().st_size
            index = self._file(WEIGHT_INDEX)
            return json.loads(Path(index).read_bytes()).get("metadata", {}).get("total_size") if index else None

    def weight_files(self) -> list[str]:
        with self.explained():
            named = getattr(self.config, "transformers_weights", None)  # which transformers reads in place of its own
            found = self._file(named) if named else self._file("model.safetensors") or self._file(WEIGHT_INDEX)
            if found and found.endswith(".safetensors"):
                return [found]
            if found and found.endswith(".safetensors.index.json"):
                return list(get_checkpoint_shard_files(self.name, found, revision=self.commit)[0])
        raise LesionError(
            f"Found no safetensors weights for {self.name}, and lesion never loads pickle. Check the network, or "
            "convert the model with save_pretrained."
        )

    def identity(self, known: dict[str, str]) -> str:
        """The commit, or a hash of a folder's contents. `known` remembers the hashes of unchanged files."""
        if self.commit:
            return self.commit

        def file_hash(path: Path) -> str:
            status = path.stat()
            stamp = f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            if stamp not in known:
                with path.open("rb") as stream:
                    known[stamp] = hashlib.file_digest(stream, "sha256").hexdigest()
            return known[stamp]

        with self.explained(), ThreadPoolExecutor() as pool:
            return digest(list(pool.map(file_hash, [Path(self.name, "config.json"), *map(Path, self.weight_files())])))

    def _file(self, name: str) -> str | None:
        return cached_file(
            self.name,
            name,
            revision=self.commit,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    @property
    def _auto_class(self) -> Any:
        wrapped = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return transformers.AutoModelForImageTextToText if wrapped and not causal else transformers.AutoModelForCausalLM

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except (LesionError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the libraries raise a dozen types for a wrong name or a damaged file
            raise LesionError(f"Cannot load model {self.name}: {_advice(self.name, error)}") from error


def _unnested(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt keeps its settings one level down."""
    inner = settings.get("quantization")
    return settings | inner if isinstance(inner, dict) else settings


def _advice(name: str, error: BaseException) -> str:
    cause = error.__cause__ or error.__context__
    if isinstance(cause, hub_errors.GatedRepoError):
        return "it is gated. Accept its terms on its Hub page, then run `hf auth login`."
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return "the Hub has no such revision. Check `revision`."
    if isinstance(cause, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        if "/" not in name or Path(name).parent.is_dir():
            return f"it is neither a folder nor a model on the Hub. {MOVED}"
        return f"it is neither a folder nor a public model on the Hub. {MOVED} A private model needs HF_TOKEN."
    if isinstance(cause, hub_errors.LocalEntryNotFoundError):
        return f"it is not a folder, not in the cache, and the Hub did not serve it. Check the network. {MOVED}"
    if "trust_remote_code" in str(error):
        return "it needs its own code. If you trust that code, set `trust_remote_code = true` in the study file."
    return first_line(error)
