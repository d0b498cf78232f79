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
from lesion.routing.sites import NOT_TEXT_MLP, Routers, find_routers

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
            if config_file is None:
                raise LesionError(f"{name} has no config.json. Name a folder that save_pretrained wrote.")
            if not self.local:
                self.commit = Path(config_file).parent.name
            self.config = transformers.AutoConfig.from_pretrained(name, **self.source)
        stored = self.config.dtype or self.config.get_text_config().dtype or torch.float32
        four_bit_floats = "fp4" in (self.quantization or "")
        if four_bit_floats and dtype not in (None, "bfloat16"):
            raise LesionError(f"{name} holds 4-bit floats, which unpack to bfloat16 only. Leave out `dtype`.")
        self.dtype: torch.dtype = getattr(torch, dtype) if dtype else torch.bfloat16 if four_bit_floats else stored

    @property
    def source(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.remote_code}

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def quantization_on(self, engine: str) -> str | None:
        """transformers unpacks compressed experts into plain ones, which take their inputs as they come."""
        stored = self.quantization
        lost = engine == "transformers" and stored and re.search(r"compressed-tensors.* W\d+A[48]\b", stored)
        return f"{stored} (the experts' activations not quantized)" if lost else stored

    @property
    def quantization(self) -> str | None:
        """The stored precision, such as `fp8` or `compressed-tensors nvfp4-pack-quantized W4A4`."""
        settings = self.quantization_config
        if not settings:
            return None
        schemes = {
            f"W{group['weights']['num_bits']}A{(group.get('input_activations') or {}).get('num_bits', 16)}"
            for group in (settings.get("config_groups") or {}).values()
            if isinstance(group, dict) and group.get("weights")
        }
        return " ".join(filter(None, [settings.get("quant_method"), settings.get("format"), *sorted(schemes)]))

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        holders = (self.config, self.config.get_text_config())
        return next((found for holder in holders if (found := getattr(holder, "quantization_config", None))), None)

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
            config = copy.deepcopy(self.config)
            return self._auto_class.from_config(config, dtype=self.dtype, trust_remote_code=self.remote_code).eval()

    def load(self, device_map: Any) -> Any:
        self.weight_files()
        with self.explained():
            model, loading = self._auto_class.from_pretrained(
                self.name,
                dtype=self.dtype,
                device_map=device_map,
                use_safetensors=True,
                use_kernels=False,  # kernels from the Hub are remote code, and may replace a whole MoE block
                output_loading_info=True,
                **self.source,
            )
        self.require_complete([key for key in loading["missing_keys"] if not is_other_modality(key)])
        return model.eval()

    def require_complete(self, missing: list[str]) -> None:
        # transformers would fill these at random and go on.
        if missing:
            raise LesionError(
                f"{self.name} lacks {len(missing)} weights, such as {min(missing)}. Download or save it again."
            )

    def weight_files(self) -> list[str]:
        with self.explained():
            if single := self._file("model.safetensors"):
                return [single]
            if index := self._file(WEIGHT_INDEX):
                return list(get_checkpoint_shard_files(self.name, index, revision=self.commit)[0])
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


def is_other_modality(key: str) -> bool:
    return any(found not in ("attention", "attn") for found in NOT_TEXT_MLP.findall(key))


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
