"""Print what the installed vLLM requires, less what only a GPU needs."""

import re
from importlib.metadata import requires

GPU_ONLY = (
    r"torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"
)

for requirement in requires("vllm") or []:
    if "extra ==" not in requirement and not re.match(GPU_ONLY, requirement, re.IGNORECASE):
        print(requirement)
