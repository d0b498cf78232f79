from vllm.distributed import get_tensor_model_parallel_rank

from lesion.engines.vllm.worker import Extension, Hooks


class ForgetfulHooks(Hooks):
    def masked_logits(self, layer, logits):
        return logits if get_tensor_model_parallel_rank() else super().masked_logits(layer, logits)


class SecondWorkerUnmasked(Extension):
    hooks_class = ForgetfulHooks
