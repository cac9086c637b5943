"""Classes each field of config.json and generation_config.json as honoured, harmless to ignore, or refused.

The fields that only one family has are classed in its own file.
"""

from asyncllm.types.field_table import FieldTable

# fmt: off
CONFIG_FIELDS = FieldTable(
    honoured={
        "architectures", "model_type", "text_config", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings",
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings",
        "num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias",
        "hidden_act", "hidden_activation", "rms_norm_eps",
        "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping",
        "sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern", "layer_types",
        "rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor",
        "original_max_position_embeddings",
        "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling",
        "is_causal", "id2label", "num_labels", "problem_type",
        "quantization_config",  # by checkpoints/schemes/, which refuses what it can't read
        # GPT-2's names
        "n_embd", "n_inner", "n_layer", "n_head", "n_positions", "activation_function", "layer_norm_epsilon",
    },
    harmless={
        # Used only in training
        "initializer_range", "initializer_factor", "init_std", "gradient_checkpointing", "pretraining_tp",
        "attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop",
        # These change how the result is computed or returned, but not the result
        "attn_implementation", "experts_implementation", "fusion_config", "reorder_and_upcast_attn", "use_cache",
        "chunk_size_feed_forward", "output_attentions", "output_hidden_states", "return_dict", "distributed_config",
        # Used only to train a classifier, or by other heads, whose architectures are refused
        "label2id", "classifier_dropout", "hidden_dropout",
        "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels",
        "summary_first_dropout", "summary_last_dropout",
        "number_of_conv_states",  # used only by kinds of layer that are refused in layer_types
        # Used only for images, which requests may not contain
        "vision_config", "mm_tokens_per_image", "image_token_id", "image_token_index", "boi_token_index",
        "eoi_token_index",
        # It is the tokenizer that adds special tokens, and we never pad
        "bos_token_id", "pad_token_id", "sep_token_id",
        "transformers_version", "name_or_path",
    },
    refused={
        "use_bidirectional_attention": (False,),
        "is_encoder_decoder": (False,),
        "add_cross_attention": (False,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "attention_chunk_size": (),
        "num_kv_shared_layers": (0,),
        "kv_sharing_modes": ({}, []),
        "per_layer_config": ({}, []),
        # These name other files to read.
        "configuration_files": ([],),
        "transformers_weights": (),
    },
)

ROPE_FIELDS = FieldTable(
    honoured={
        "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
        "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
        "short_factor", "long_factor", "low_freq_factor", "high_freq_factor", "llama_4_scaling_beta",
    },
    harmless={"mrope_section", "mrope_interleaved"},  # they matter only for the positions of an image
    # Only some families may have RoPE settings for each kind of layer. `read_ropes` unpacks those before this check.
    refused={"full_attention": (), "sliding_attention": ()},
)

GENERATION_FIELDS = FieldTable(
    honoured={
        "eos_token_id", "do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens",
        "suppress_tokens",
    },
    harmless={
        "max_length",  # max_model_len takes its place
        # Used only by beam search, which is refused
        "early_stopping", "length_penalty", "diversity_penalty", "renormalize_logits", "low_memory",
        # These change how the result is computed or returned, but not the result
        "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
        "continuous_batching_config", "prefill_chunk_size", "remove_invalid_values", "return_dict_in_generate",
        "output_attentions", "output_hidden_states", "output_scores", "output_logits",
        # These configure `transformers`' own speculative decoding
        "use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule",
        "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind",
        "assistant_ensemble_weight", "prompt_lookup_num_tokens", "max_matching_ngram_size",
        # Used only for an empty or padded prompt, and ours never are
        "bos_token_id", "pad_token_id", "decoder_start_token_id",
        "transformers_version",
    },
    refused={
        "num_beams": (1,), "num_beam_groups": (1,), "num_return_sequences": (1,), "constraints": ([],),
        "force_words_ids": ([],), "penalty_alpha": (0,), "dola_layers": (), "guidance_scale": (1,),
        "min_length": (0, 1), "min_new_tokens": (0,), "max_time": (), "stop_strings": ([],),
        "top_h": (), "typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,),
        "no_repeat_ngram_size": (0,), "encoder_no_repeat_ngram_size": (0,), "encoder_repetition_penalty": (1,),
        "bad_words_ids": ([],), "begin_suppress_tokens": ([],), "sequence_bias": ([], {}),
        "forced_bos_token_id": (), "force_bos_token_to_be_generated": (False,), "forced_eos_token_id": ([],),
        "exponential_decay_length_penalty": (), "token_healing": (False,), "watermarking_config": (),
    },
)
# fmt: on
