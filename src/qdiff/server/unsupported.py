"""The fields of OpenAI, Anthropic, llama-server and vLLM that a route may leave unread."""

from typing import Any


def _each(names: str, *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


# No value of these changes an answer. Some only tune a sampler that must be off.
HARMLESS = _each(
    "model user metadata client_metadata store service_tier safety_identifier prediction priority "
    "prompt_cache_key prompt_cache_retention prompt_cache_options cache_control cache_salt "
    "cache_prompt id_slot n_cache_reuse n_keep n_discard keep_alive request_id inference_geo speed "
    "include_obfuscation parallel_tool_calls backend_sampling min_keep mirostat_tau mirostat_eta "
    "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers dynatemp_exponent "
    "xtc_threshold adaptive_decay"
)

# These are refused, but for the values with which they do nothing.
NEUTRAL = {
    **_each("typical_p typ_p tfs_z length_penalty best_of n n_cmpl", 1),
    **_each(
        "mirostat mirostat_mode dry_multiplier dynatemp_range xtc_probability top_a n_indent "
        "min_tokens no_repeat_ngram_size n_probs top_logprobs",
        0,
    ),
    **_each("top_n_sigma t_max_predict_ms", -1, 0),
    **_each("adaptive_target reasoning_budget_tokens thinking_budget_tokens reasoning_budget", -1),
    **_each(
        "echo logprobs background use_beam_search post_sampling_probs grammar_lazy stream receipt "
        "include_stop_str_in_output return_tokens_as_token_ids",
        False,
    ),
    **_each("skip_special_tokens add_special_tokens parse_tool_calls", True),
    **_each(
        "tools functions lora stop_token_ids bad_words allowed_token_ids grammar_triggers "
        "preserved_tokens mcp_servers documents response_fields options stop stop_sequences",
        [],
        {},
    ),
    **_each("suffix grammar generation_prompt previous_response_id", ""),
    **_each(
        "audio web_search_options moderation conversation prompt messages input system container "
        "instructions max_tool_calls samplers chat_template chat_template_kwargs guided_json "
        "guided_regex guided_choice guided_grammar structured_outputs truncate_prompt_tokens "
        "prompt_logprobs logits_processors response_format json_schema reasoning thinking "
        "reasoning_effort max_output_tokens max_new_tokens"
    ),
    **_each("tool_choice function_call", "none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "reasoning_format": ("auto", "deepseek"),
    "embd_normalize": (2,),
}
