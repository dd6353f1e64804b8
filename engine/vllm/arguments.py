"""The arguments of vLLM's engine and server that Surefoot does not have, as of vLLM 0.36, and some older ones.

Each name has its default in vLLM, or a tuple of the values that ask for nothing. None asks for nothing too. The type
says how the flag is written: a bool is a switch, a list takes several words, and any other takes one.
"""

from typing import Any

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-asc": "--api-server-count",
    "-O": "--optimization-level",
}

# By the reason that they are not needed. These are ignored at any value, so none may be able to change a reply.
NOT_NEEDED: dict[str, dict[str, Any]] = {
    "tools are always on": {"enable_auto_tool_choice": False},
    "chunked prefill is always on": {"enable_chunked_prefill": True},
    "usage always has the cached tokens": {"enable_prompt_tokens_details": False},
    "a preempted sequence is recomputed, never swapped": {"swap_space": None, "preemption_mode": None},
    "only warnings and errors are logged": {
        "disable_log_requests": False,
        "disable_log_stats": False,
        "disable_uvicorn_access_log": False,
        "disable_access_log_for_endpoints": None,
        "uvicorn_log_level": None,
        "log_level": None,
        "max_log_len": None,
        "log_error_stack": False,
        "enable_log_deltas": True,
        "aggregate_engine_logging": False,
        "use_tqdm_on_load": True,
    },
    "there are no API docs pages": {"disable_fastapi_docs": False},
    "only text is read": {
        "language_model_only": False,
        "limit_mm_per_prompt": None,
        "skip_mm_profiling": False,
        "disable_chunked_mm_input": False,
        "disable_mm_preprocessor_cache": False,
        "mm_processor_cache_gb": None,
        "mm_processor_cache_type": None,
        "mm_processor_kwargs": None,
        "mm_encoder_tp_mode": None,
        "mm_encoder_attn_backend": None,
        "encoder_cache_size": None,
        "media_io_kwargs": None,
        "allowed_local_media_path": None,
        "allowed_media_domains": [],
    },
    "the kernels option chooses the kernels": {
        "attention_backend": None,
        "attention_config": None,
        "kernel_config": None,
        "linear_backend": None,
        "moe_backend": None,
        "mamba_backend": None,
        "gdn_prefill_backend": None,
        "all2all_backend": None,
        "enable_flashinfer_autotune": False,
        "disable_cascade_attn": False,
        "disable_custom_all_reduce": False,
    },
    "CUDA graphs are chosen by the engine, and enforce_eager turns them off": {
        "compilation_config": None,
        "optimization_level": None,
        "performance_mode": None,
        "cudagraph_capture_sizes": [],
        "cuda_graph_sizes": [],
        "max_cudagraph_capture_size": None,
        "max_seq_len_to_capture": None,
    },
    "the cache's layout is fixed": {
        "block_size": None,
        "mamba_block_size": None,
        "mamba_cache_mode": None,
        "prefix_caching_hash_algo": None,
        "prefix_match_unit": None,
        "prefix_cache_retention_interval": None,
        "disable_hybrid_kv_cache_manager": False,
        "use_v2_block_manager": False,
    },
    "max_num_seqs and max_num_batched_tokens are the scheduler's only limits": {
        "long_prefill_token_threshold": None,
        "max_num_partial_prefills": None,
        "max_long_partial_prefills": None,
        "max_num_scheduled_tokens": None,
        "num_scheduler_steps": None,
        "scheduler_reserve_full_isl": True,
        "watermark": None,
        "async_scheduling_depth": None,
    },
    "stream_interval_seconds sets how often chunks are sent": {"stream_interval": None},
    "tensor parallelism always divides the experts between the ranks": {"enable_expert_parallel": False},
    "the server is one process": {
        "api_server_count": None,
        "disable_frontend_multiprocessing": False,
        "renderer_num_workers": None,
    },
    "only the files that are needed are fetched and mapped": {
        "ignore_patterns": [],
        "safetensors_load_strategy": None,
        "max_parallel_loading_workers": None,
    },
}

# By the advice that comes with the refusal. These are ignored only at a value that asks for nothing.
LACKING: dict[str, dict[str, Any]] = {
    "give the adapter's folder as the model, which merges it into its base": {
        "enable_lora": False,
        "lora_modules": None,
        "max_loras": 1,
        "max_lora_rank": 16,
        "max_cpu_loras": None,
        "lora_dtype": "auto",
        "lora_target_modules": None,
        "fully_sharded_loras": False,
        "default_mm_loras": None,
    },
    "split the model with tensor_parallel_size": {
        "pipeline_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
    },
    "serve several copies of the model with --replicas": {
        "data_parallel_size": 1,
        "data_parallel_size_local": 1,
        "data_parallel_rank": None,
        "data_parallel_start_rank": None,
        "data_parallel_address": None,
        "data_parallel_rpc_port": None,
        "data_parallel_backend": "mp",
        "data_parallel_hybrid_lb": False,
        "data_parallel_external_lb": False,
        "headless": False,
    },
    "one engine runs on one machine, and --replicas with --ray-address uses several": {
        "nnodes": 1,
        "node_rank": 0,
        "master_addr": None,
        "master_port": None,
        "distributed_executor_backend": ("mp", "uni"),
    },
    "choose GPUs with device, or with CUDA_VISIBLE_DEVICES": {"device_ids": None},
    "the cache has the model's dtype, so to fit more, lower max_model_len or raise kv_cache_memory_bytes": {
        "kv_cache_dtype": "auto",
        "kv_cache_dtype_skip_layers": None,
        "calculate_kv_scales": False,
    },
    "the engine chooses the type of recurrent states, so leave it out": {
        "mamba_cache_dtype": "auto",
        "mamba_ssm_cache_dtype": "auto",
    },
    "the cache stays in this engine's memory, and kv_cache_memory_bytes sizes it": {
        "kv_offloading_size": 0,
        "kv_offloading_backend": "native",
        "kv_transfer_config": None,
        "kv_events_config": None,
    },
    "give num_kv_blocks, in blocks of 16 tokens": {"num_gpu_blocks_override": None},
    "give gpu_memory_utilization": {"device_memory_utilization": None},
    "the weights stay on the device, so use a quantized model or tensor_parallel_size": {
        "cpu_offload_gb": 0,
        "cpu_offload_params": None,
        "offload_backend": "auto",
        "offload_group_size": 0,
    },
    "give method, model and num_speculative_tokens in speculative_config": {
        "spec_method": None,
        "spec_model": None,
        "spec_tokens": None,
        "speculative_model": None,
        "num_speculative_tokens": None,
        "ngram_prompt_lookup_max": None,
    },
    "give backend and the other options in each request's structured_outputs": {
        "structured_outputs_config": ({"backend": "auto"},),
        "guided_decoding_backend": "auto",
        "guided_decoding_disable_any_whitespace": False,
        "guided_decoding_disable_additional_properties": False,
        "guided_decoding_disable_fallback": False,
    },
    "give reasoning_parser, or reasoning_end for a marker of your own": {
        "enable_reasoning": False,
        "reasoning_config": None,
        "reasoning_parser_plugin": None,
        "reasoning_effort_map": None,
    },
    "the tool format is learnt from the chat template, or named by tool_call_parser": {
        "tool_parser_plugin": None,
        "tool_strict_level": None,
    },
    "run the tools in the client": {"tool_server": None},
    "give it in each SamplingParams of the library": {"seed": None, "logits_processors": None},
    "edit config.json in a copy of the model's folder": {
        "hf_overrides": None,
        "hf_config_path": None,
        "rope_scaling": None,
        "rope_theta": None,
        "disable_sliding_window": False,
        "model_class_overrides": None,
        "quantization_config": None,
    },
    "the format is told from the model's files, which must be Hugging Face's or GGUF": {
        "load_format": ("auto", "safetensors", "hf", "gguf"),
        "config_format": ("auto", "hf"),
        "tokenizer_mode": ("auto", "hf"),
        "model_loader_extra_config": None,
    },
    "the engine chooses between its own decoder and transformers, so leave it out": {"model_impl": ("auto", "vllm")},
    "revision covers the weights, the code and the tokenizer, and tokenizer can name a folder": {
        "code_revision": None,
        "tokenizer_revision": None,
    },
    "set HF_HUB_CACHE in the environment": {"download_dir": None},
    "set HF_TOKEN in the environment, or run `hf auth login`": {"hf_token": None},
    "only text generation is offered, so leave it out": {
        "task": ("auto", "generate"),
        "runner": ("auto", "generate"),
        "convert": ("auto", "none"),
        "pooler_config": None,
        "override_pooler_config": None,
        "diffusion_config": None,
        "io_processor_plugin": None,
    },
    "prompts are text or token ids, and the tokenizer always loads, so leave it out": {
        "skip_tokenizer_init": False,
        "tokens_only": False,
        "enable_prompt_embeds": False,
        "enable_mm_embeds": False,
    },
    "a message's content reaches the template as text, so leave it out": {
        "chat_template_content_format": ("auto", "string")
    },
    "a request cannot send a template, so give chat_template at start": {"trust_request_chat_template": False},
    "ask for it in each request, with stream_options.include_usage": {"enable_force_include_usage": False},
    "ask for return_token_ids in each request": {"return_tokens_as_token_ids": False},
    "ban tokens with logit_bias or bad_words": {"masked_token_ids": None},
    "requests are served in the order that they come, so leave it out": {
        "scheduling_policy": "fcfs",
        "scheduler_cls": None,
    },
    "give --max-queued-requests": {"max_num_queued_reqs": None, "max_num_queued_tokens": None},
    "give --drain-seconds": {"shutdown_timeout": 0},
    "put a reverse proxy in front of the server for that": {
        "ssl_keyfile": None,
        "ssl_certfile": None,
        "ssl_ca_certs": None,
        "ssl_cert_reqs": 0,
        "ssl_ciphers": None,
        "enable_ssl_refresh": False,
        "root_path": None,
        "uds": None,
        "middleware": None,
        "enable_request_id_headers": False,
        "sse_keep_alive_interval": 0,
    },
    "--allowed-origins is the only option for CORS": {
        "allow_credentials": False,
        "allowed_methods": (["*"],),
        "allowed_headers": (["*"],),
    },
    "requests are not logged or traced, so read the server's /metrics": {
        "enable_log_requests": False,
        "enable_log_outputs": False,
        "logging_config": None,
        "log_config_file": None,
        "otlp_traces_endpoint": None,
        "collect_detailed_traces": None,
        "profiler_config": None,
        "enable_server_load_tracking": False,
        "enable_per_request_metrics": False,
        "enable_mfu_metrics": False,
        "kv_cache_metrics": False,
        "cudagraph_metrics": False,
    },
    "close the LLM to free its memory, and make a new one": {
        "enable_sleep_mode": False,
        "weight_transfer_config": None,
    },
    "there is nothing in its place, so leave it out": {
        "additional_config": None,
        "worker_cls": "auto",
        "worker_extension_cls": None,
        "enable_dbo": False,
        "enable_eplb": False,
        "eplb_config": None,
        "enable_elastic_ep": False,
        "enable_fault_tolerance": False,
        "enable_return_routed_experts": False,
        "kv_sharing_fast_prefill": False,
        "numa_bind": False,
        "watermark_config": None,
        "grpc": False,
        "response_role": "assistant",
        "enable_tokenizer_info_endpoint": False,
    },
}

# The rest mostly tune the features above. They are refused at any value.
OTHERS = """
    all2all_timeout_seconds allow_deprecated_quantization anthropic_disabled_thinking_effort aux_output_config
    cache_aware_admission_threshold cache_aware_admission_window checkpoint_prepare_on_startup cohere_format
    cohere_is_reasoning_model cp_kv_cache_interleave_size cpu_distributed_timeout_seconds custom_histogram_buckets
    data_parallel_coordinator_startup_timeout_seconds data_parallel_multi_port_external_lb
    data_parallel_supervisor_port dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate disable_nccl_for_dp_synchronization
    distributed_timeout_seconds dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
    dp_supervisor_probe_timeout_s dp_sync_interval ec_events_config ec_manager_config ec_transfer_config
    elastic_ep_max_dp_size enable_batch_sharded_sampling enable_cumem_allocator enable_ep_weight_filter
    enable_extensible_kv_cache enable_flash_late_interaction enable_hc_sp enable_layerwise_nvtx_tracing
    enable_logging_iteration_details enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mixed_moe_lora_format enable_moe_shared_loras
    enable_nccl_comm_suspend enable_offline_docs enable_prefill_hold enable_prompt_token_ids enable_scale_out
    enable_shm_tensor_arena enable_tower_connector_lora enable_trace_replay endpoint_plugin_stop_timeout
    engram_config exclude_tools_when_tool_choice_none expert_placement_strategy fail_on_environ_validation
    fault_tolerance_config fingerprint_mode fingerprint_value grpc_port h11_max_header_count
    h11_max_incomplete_event_size interleave_mm_strings ir_op_priority jit_monitor_mode jit_monitor_verbose
    kda_decode_backend kda_prefill_backend kv_cache_metrics_sample long_prefill_token_threshold_adaptive
    lora_split_k_reduction mamba_cache_philox_rounds mamba_prefill_backend mamba_ssu_algorithm
    max_async_kv_loads_per_step max_expert_lora_rank max_lora_cls_labels max_num_active_seqs
    max_num_inflight_kv_loads max_tokenize_tokens mm_device_do_normalize mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
    mm_encoder_fp8_scale_save_path mm_encoder_only mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_device
    mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_tensor_refs_config model_share_config
    monokernel numa_bind_cpus numa_bind_nodes offload_num_in_group offload_params offload_prefetch_step
    per_request_spec_decode_metrics pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
    prefill_schedule_interval pt_load_map_location ray_workers_use_nsight release_weight_page_cache
    replayssm_buffer_len return_sampling_mask safetensors_prefetch_block_size safetensors_prefetch_num_threads
    show_hidden_metrics_for_version shuffle_safetensors_files sleep_mode_backend sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names sparse_indexer_topk_backend specialize_active_lora swa_bounded_replay
    trust_request_mm_kwargs ubatch_size use_fp64_gumbel use_replayssm video_pruning_method video_pruning_rate
    watchdog_config
"""
