"""Every private name that the dry run of transformers needs."""

from __future__ import annotations

from kernels_probe.simulation.patching import Name

PACKAGE = "transformers"
MODELS_OWN_CODE = "transformers_modules"
DISPATCHER = "accelerate"  # which places the model, and calls back into it

MODEL = Name("transformers.modeling_utils:PreTrainedModel")
LOAD_WEIGHTS = "_load_pretrained_model"
BUILD_FROM_CONFIG = "_from_config"
POSTPONE_CONVERSION_ERRORS = Name("transformers.core_model_loading:log_conversion_errors", optional=True)
ON_NETWORK_MOUNT = Name("transformers.modeling_utils:_is_on_hf_mount", optional=True)
USE_KERNELS = Name("transformers.modeling_utils:PreTrainedModel.set_use_kernels", optional=True)
KERNELS_ARE_AVAILABLE = Name("transformers.utils:is_kernels_available")
FETCH_KERNEL = Name("kernels._internals.layer.layer:get_kernel")
FIND_KERNEL = Name("kernels:has_kernel")
TIE_WEIGHTS = "tie_weights"
TOKENIZER = Name("transformers:AutoTokenizer")

WITHOUT_TOP_MODE = Name("torch.overrides:_pop_mode_temporarily")
QUANTIZING_OPERATORS = ("quantize_4bit", "quantize_blockwise", "int8_vectorwise_quant", "dequantize_blockwise")
