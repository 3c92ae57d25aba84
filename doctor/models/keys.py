"""The keys under which configs state each figure."""

HIDDEN = ("hidden_size", "n_embd", "d_model", "dim", "n_embed")
LAYERS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers", "n_layers")
HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
HEAD_DIM = ("head_dim", "d_kv", "kv_channels", "attention_head_dim")
INTERMEDIATE = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "decoder_ffn_dim", "d_ff", "n_inner")
EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
EXPERT_INTERMEDIATE = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size")
VOCABULARY = ("padded_vocab_size", "vocab_size")
