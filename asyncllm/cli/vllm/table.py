"""Every flag and VLLM_* variable of vLLM 0.36, and removed ones that charts still pass. rows.py has the notation.

A setting may have no effect only if ignoring it changes no answer, apart from rounding, and opens nothing up. One that
only switches on a route or a field that we lack has no effect, since a request that uses those gets an error.

To honour a setting, add a field of its name in `asyncllm/config/`, and move it to the first row.
"""

from asyncllm.cli.vllm.rows import Table, already_so, honoured, no_effect, refused, renamed
from asyncllm.config.kv_dtype import NAMES as KV_DTYPE_NAMES
from asyncllm.config.quantization import NAMES as QUANTIZATION_NAMES
from asyncllm.config.speculative import METHODS as SPECULATIVE_METHODS

SHORT_FLAGS = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-spec-draft-tp": "--speculative-draft-tensor-parallel-size",
    "-tp": "--tensor-parallel-size",
}

# fmt: off
TABLE = Table(
    honoured(f"""
        --model= --config= --revision= --tokenizer= --tokenizer-revision= --download-dir= --hf-token=
        --trust-remote-code --dtype= --max-model-len= --seed= --max-logprobs= --served-model-name=... --chat-template=
        --default-chat-template-kwargs= --generation-config= --override-generation-config=
        --load-format=auto|safetensors|gguf|dummy --quantization={"|".join(QUANTIZATION_NAMES)}
        --tensor-parallel-size= --distributed-executor-backend=mp|uni|ray --distributed-timeout-seconds=
        --device= --enforce-eager --block-size= --gpu-memory-utilization=
        --kv-cache-memory-bytes= --num-gpu-blocks-override= --enable-prefix-caching
        --kv-cache-dtype={"|".join(KV_DTYPE_NAMES)} --kv-offloading-size= --kv-offloading-backend=
        --speculative-config= --speculative-config.method={"|".join(SPECULATIVE_METHODS)}
        --kv-transfer-config= --kv-transfer-config.kv_connector=lmcacheconnectorv1|lmcachempconnector
        --kv-transfer-config.kv_connector=lmcacheconnectorv1dynamic|lmcachempconnectordynamic
        --max-num-seqs= --max-num-batched-tokens= --max-num-queued-reqs= --enable-chunked-prefill --scheduling-policy=
        --enable-lora --lora-modules=... --max-loras= --max-lora-rank= --max-cpu-loras= --lora-target-modules=...
        --enable-auto-tool-choice --tool-call-parser= --reasoning-parser=
        --host= --port= --root-path= --shutdown-timeout= --api-key=... --disable-fastapi-docs
        --allowed-origins= --allowed-methods= --allowed-headers= --allow-credentials
        --ssl-certfile= --ssl-keyfile= --ssl-ca-certs= --ssl-cert-reqs= --ssl-ciphers=
        --enable-prompt-tokens-details --enable-request-id-headers --enable-log-requests --disable-log-stats
        --log-level= --log-config-file= --uvicorn-log-level= --disable-uvicorn-access-log
        --otlp-traces-endpoint= --collect-detailed-traces=... --fail-on-environ-validation
        VLLM_API_KEY VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_HTTP_TIMEOUT_KEEP_ALIVE
        VLLM_LOGGING_LEVEL VLLM_CONFIGURE_LOGGING VLLM_LOGGING_CONFIG_PATH
    """),
    renamed("--max-model-len=auto", to="--max-model-len=-1"),
    renamed("--device-memory-utilization=", to="--gpu-memory-utilization"),
    renamed("--worker-use-ray", to="--distributed-executor-backend=ray"),
    renamed("--structured-outputs-config.reasoning_parser=", to="--reasoning-parser"),
    renamed("--logging-config.log_level=", to="--log-level"),
    renamed("--logging-config.formatter=", to="--log-format"),
    renamed("--logging-config.configure_logging=", to="--configure-logging"),
    renamed("--logging-config.pylogging_config_file=", to="--log-config-file"),
    renamed(f"--spec-method={'|'.join(SPECULATIVE_METHODS)}", to="--speculative-config.method"),
    renamed("--spec-model= --speculative-model=", to="--speculative-config.model"),
    renamed("--spec-tokens= --num-speculative-tokens=", to="--speculative-config.num_speculative_tokens"),
    renamed("--speculative-model-quantization=", to="--speculative-config.quantization"),
    renamed("VLLM_BATCH_INVARIANT=1|true", to="--exact=true"),
    renamed("VLLM_ENABLE_RESPONSES_API_STORE=0|false", to="--response-store-bytes=0"),
    already_so("""
        --runner=auto|generate|pooling --convert=auto|none|embed --task=auto|generate|embed|embedding|classify|score
        --tokenizer-mode=auto|hf --config-format=auto|hf --model-impl=auto|vllm --hf-token=true
        --calculate-kv-scales --lora-dtype=auto --logprobs-mode=raw_logprobs --worker-cls=auto
        --chat-template-content-format=auto|string --response-role=assistant --tool-strict-level=auto
        --anthropic-disabled-thinking-effort=auto|none --enable-reasoning
        --pipeline-parallel-size=1 --decode-context-parallel-size=1 --prefill-context-parallel-size=1 --nnodes=1
        --node-rank=0 --data-parallel-size=1 --data-parallel-size-local=1 --data-parallel-rank=0
        --data-parallel-start-rank=0 --async-scheduling --enable-server-load-tracking --enable-offline-docs
        --structured-outputs-config.disable_any_whitespace=false --structured-outputs-config.enable_in_reasoning=false
        --structured-outputs-config.disable_additional_properties=false --disable-custom-all-reduce
        --speculative-draft-tensor-parallel-size=1
        VLLM_BATCH_INVARIANT VLLM_ENABLE_RESPONSES_API_STORE VLLM_ENFORCE_STRICT_TOOL_CALLING=1|true VLLM_DP_SIZE=1
        VLLM_NO_USAGE_STATS VLLM_DO_NOT_TRACK VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT=0
    """),

    refused("a model is split only by --tensor-parallel-size, whose ranks may be on several machines", """
        --pipeline-parallel-size= --decode-context-parallel-size= --prefill-context-parallel-size=
    """),
    refused("one command starts all ranks: for several machines, give it --distributed-executor-backend ray", """
        --nnodes= --node-rank= --headless --api-server-count=0
    """),
    refused("an engine starts its own ranks, on this machine or on Ray", "--distributed-executor-backend="),
    refused("use --replicas for several engines", """
        --data-parallel-size= --data-parallel-size-local= --data-parallel-rank= --data-parallel-start-rank=
        --data-parallel-external-lb --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb
        --enable-elastic-ep VLLM_DP_SIZE=
    """),
    refused("choose a GPU with --device cuda:N or CUDA_VISIBLE_DEVICES", "--device-ids="),
    refused("floats can be rounded only to int8 or fp8, and the quantized checkpoints that load need no flag", """
        --quantization= --quantization-config= --qlora-adapter-name-or-path=
    """),
    refused("the only rounded KV is int8, and fp8 with 4 exponent bits", "--kv-cache-dtype="),
    refused("all layers keep their KV in one type", "--kv-cache-dtype-skip-layers=..."),
    refused("tokens are guessed from the text so far, or by a draft model that also runs on its own", """
        --speculative-config.method= --spec-method=
    """),
    refused("the only connectors are LMCache's two; --kv-store also takes a folder or Redis", """
        --kv-transfer-config.kv_connector=
    """),
    refused("a model is read in Hugging Face's format, with safetensors, from a folder or the hub", """
        --load-format= --config-format= --tokenizer-mode= --skip-tokenizer-init --model-share-config=
        VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH= VLLM_TEST_FORCE_LOAD_FORMAT=
    """),
    refused("a model runs as its config.json says: change that in a copy of its folder", """
        --hf-overrides= --hf-config-path= --rope-scaling= --rope-theta= --disable-sliding-window
        --override-attention-dtype=
    """),
    refused("the checkpoint decides what an engine serves, and no model is converted", """
        --runner= --convert= --task= --diffusion-config= --mm-encoder-only --tokens-only
    """),
    refused("pooling follows the checkpoint, or a request's pooling_type and normalize", """
        --pooler-config= --override-pooler-config=
    """),
    refused("no plug-in or other outside code is run", """
        --middleware=... --logits-processors=... --tool-parser-plugin= --reasoning-parser-plugin= --io-processor-plugin=
        --model-impl= --model-class-overrides= --worker-cls= --worker-extension-cls= --scheduler-cls=
        --additional-config= --override-neuron-config= --tool-server=
        VLLM_PLUGINS= VLLM_LORA_RESOLVER_CACHE_DIR= VLLM_LORA_RESOLVER_HF_REPO_LIST=
    """),
    refused("an adapter is plain LoRA, and is applied whole", """
        --lora-dtype= --long-lora-scaling-factors=... --enable-lora-bias --default-mm-loras=
        --enable-prompt-adapter --prompt-adapters=...
    """),
    refused("the prompt can't be changed in this way", """
        --chat-template-content-format= --exclude-tools-when-tool-choice-none --reasoning-effort-map=
        --anthropic-disabled-thinking-effort= --reasoning-config=
        VLLM_SYSTEM_START_DATE= VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
    """),
    refused("the choice of tokens, or what a response holds, can't be changed in this way", """
        --masked-token-ids=... --watermark-config= --logprobs-mode= --response-role= --return-sampling-mask
        --enable-return-routed-experts --aux-output-config= --enable-per-request-metrics VLLM_RAISE_ON_LOGIT_NANS
    """),
    refused("only a request can ask for this, not the server for all", """
        --enable-force-include-usage --return-tokens-as-token-ids --tool-strict-level= --structured-outputs-config=
        --guided-decoding-disable-any-whitespace --guided-decoding-disable-additional-properties
        VLLM_ENFORCE_STRICT_TOOL_CALLING=
    """),
    refused("a request must name a served model: give --served-model-name every name that clients use", """
        VLLM_SKIP_MODEL_NAME_VALIDATION
    """),
    refused("the server speaks HTTP, on a TCP port", "--uds= --grpc --grpc-port="),
    refused("certificates are read once: restart the server when they change", "--enable-ssl-refresh"),
    refused("there is no mode for confidential computing", """
        VLLM_CONFIDENTIAL_COMPUTE
    """),
    refused("a process can't be saved and restored", "--checkpoint-prepare-on-startup"),
    refused("the queue is limited by --max-num-queued-reqs and --request-memory-bytes", "--max-num-queued-tokens="),
    refused("the limits on a request are fixed, and this one would be stricter", """
        --h11-max-incomplete-event-size= --h11-max-header-count= --max-tokenize-tokens= VLLM_MAX_TOKENIZE_TOKENS=
        VLLM_HTTP_MAX_REQUEST_BODY_SIZE= VLLM_MAX_N_SEQUENCES= VLLM_MAX_COMPLETION_PROMPTS= VLLM_MAX_STOP_STRINGS=
        VLLM_MAX_STOP_TOKEN_IDS= VLLM_MAX_NUM_BAD_WORDS= VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=
        VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT=
    """),
    refused("it has only the keys log_level, formatter, configure_logging and pylogging_config_file", """
        --logging-config=
    """),

    no_effect("the limits on a request are fixed, and are at least this strict", """
        --h11-max-incomplete-event-size=32768+ --h11-max-header-count=128+ --max-tokenize-tokens=0|-1
        VLLM_MAX_TOKENIZE_TOKENS=0|-1 VLLM_HTTP_MAX_REQUEST_BODY_SIZE=0|16777216+ VLLM_MAX_N_SEQUENCES=1024+
        VLLM_MAX_COMPLETION_PROMPTS=1024+ VLLM_MAX_STOP_STRINGS=64+ VLLM_MAX_STOP_TOKEN_IDS=1024+
        VLLM_MAX_NUM_BAD_WORDS=1024+ VLLM_ALLOW_LONG_MAX_MODEL_LEN
    """),
    no_effect("size the KV cache with --kv-cache-memory-bytes; threads follow the CPU affinity and quota", """
        --numa-bind --numa-bind-nodes=... --numa-bind-cpus=... VLLM_CPU_*
    """),
    no_effect("weights stay on the device, and a preempted request resumes from the caches", """
        --cpu-offload-gb= --cpu-offload-params=... --offload-backend= --offload-group-size= --offload-num-in-group=
        --offload-prefetch-step= --offload-params=... --swap-space= --preemption-mode= VLLM_WEIGHT_OFFLOADING_*
    """),
    no_effect("the same files are loaded, in our own way", """
        --load-format=runai_streamer|fastsafetensors|instanttensor --tokenizer-mode=slow --model-loader-extra-config=
        --safetensors-load-strategy= --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --shuffle-safetensors-files --release-weight-page-cache --ignore-patterns=... --use-tqdm-on-load
        --pt-load-map-location= --max-parallel-loading-workers= --code-revision= --allow-deprecated-quantization
        VLLM_USE_FASTOKENS VLLM_FASTSAFETENSORS_QUEUE_SIZE VLLM_RELOAD_MODE VLLM_ENABLE_STARTUP_PLAN
    """),
    no_effect("8-bit KV takes the scales of each token from that token's own values", "--quantization-param-path="),
    no_effect("the engine chooses how to guess tokens, and keeps only those that the model would have given", """
        --ngram-prompt-lookup-min= --ngram-prompt-lookup-max= --num-lookahead-slots= --speculative-disable-mqa-scorer
        --speculative-max-model-len= --speculative-disable-by-batch-size=
        --spec-decoding-acceptance-method= --typical-acceptance-sampler-posterior-threshold=
        --typical-acceptance-sampler-posterior-alpha= --disable-logprobs-during-spec-decoding
        VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN
    """),
    no_effect("a draft model runs whole on rank 0", "--speculative-draft-tensor-parallel-size="),
    no_effect("every grammar is enforced by llguidance, within fixed limits", """
        --structured-outputs-config.backend= --structured-outputs-config.disable_fallback= --guided-decoding-backend=
        --guided-decoding-disable-fallback VLLM_XGRAMMAR_CACHE_MB VLLM_REGEX_COMPILATION_TIMEOUT_S
        VLLM_V0_USE_OUTLINES_CACHE VLLM_V1_USE_OUTLINES_CACHE VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS
    """),
    no_effect("it tunes vLLM's scheduler or cache", """
        --max-num-scheduled-tokens= --max-num-active-seqs= --max-num-inflight-kv-loads= --max-async-kv-loads-per-step=
        --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive --max-num-partial-prefills=
        --max-long-partial-prefills= --scheduler-reserve-full-isl --watermark= --prefill-schedule-interval=
        --enable-prefill-hold --prefill-hold-ttft-weight= --prefill-hold-max-wait= --cache-aware-admission-window=
        --cache-aware-admission-threshold= --async-scheduling-depth= --stream-interval= --scheduler-delay-factor=
        --num-scheduler-steps= --multi-step-stream-outputs --disable-async-output-proc --use-v2-block-manager
        --disable-hybrid-kv-cache-manager --enable-extensible-kv-cache --prefix-caching-hash-algo= --prefix-match-unit=
        --prefix-cache-retention-interval= --performance-mode=
        VLLM_KV_CACHE_LAYOUT VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_USE_SIMPLE_KV_OFFLOAD
        VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    """),
    no_effect("it chooses or tunes vLLM's kernels or compiler", """
        --attention-backend= --attention-config= --compilation-config= --optimization-level= --kernel-config=
        --cudagraph-capture-sizes=... --cuda-graph-sizes=... --max-cudagraph-capture-size= --max-seq-len-to-capture=
        --ir-op-priority= --enable-flashinfer-autotune --monokernel --linear-backend= --disable-cascade-attn
        --use-fp64-gumbel --enable-cumem-allocator --lora-split-k-reduction= --specialize-active-lora
        --fully-sharded-loras --lora-extra-vocab-size= --enable-lora-embedding-modules
        VLLM_ATTENTION_BACKEND VLLM_FLOAT32_MATMUL_PRECISION VLLM_DISABLED_KERNELS VLLM_TUNED_CONFIG_FOLDER
        VLLM_FLASH_ATTN_* VLLM_*FLASHINFER* VLLM_*TRITON* VLLM_*DEEP_GEMM* VLLM_*MARLIN* VLLM_HUMMING_* VLLM_*TRTLLM*
        VLLM_*COMPILE* VLLM_*CUDAGRAPH* VLLM_ENABLE_INDUCTOR_* VLLM_*FP4* VLLM_*FP8* VLLM_LORA_DISABLE_PDL
        VLLM_LORA_ENABLE_DUAL_STREAM VLLM_FORCE_AOT_LOAD VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_BYTECODE_HOOK
        VLLM_ENABLE_PREGRAD_PASSES VLLM_USE_LAYERNAME VLLM_USE_HW_AGNOSTIC VLLM_USE_OINK_OPS VLLM_ENABLE_HPC_OPS
        VLLM_USE_FBGEMM VLLM_USE_CUDNN_PREFILL VLLM_V1_USE_PREFILL_DECODE_ATTENTION VLLM_STRICT_QUANT_SCHEME
        VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD VLLM_USE_LOCALITY_DOMAINS
        VLLM_WSL2_ENABLE_PIN_MEMORY
    """),
    no_effect("ranks meet at free ports, on loopback or at the addresses of their Ray nodes", """
        --master-addr= --master-port= VLLM_HOST_IP VLLM_LOOPBACK_IP VLLM_PORT
    """),
    no_effect("it tunes vLLM's processes, or how they talk to each other", """
        --ray-workers-use-nsight --api-server-count= --cpu-distributed-timeout-seconds=
        --headless-client-handshake-address= --disable-frontend-multiprocessing
        --dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size=
        --data-parallel-address= --data-parallel-rpc-port= --data-parallel-backend= --data-parallel-supervisor-port=
        --data-parallel-coordinator-startup-timeout-seconds= --dp-supervisor-probe-interval-s=
        --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold= --dp-sync-interval=
        --disable-nccl-for-dp-synchronization --enable-batch-sharded-sampling --pp-microbatch-min-tokens=
        --enable-dbo --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule=
        --enable-shm-tensor-arena --enable-fault-tolerance --fault-tolerance-config= --renderer-num-workers=
        --tokenizer-pool-size= --tokenizer-pool-type= --tokenizer-pool-extra-config= --endpoint-plugin-stop-timeout=
        VLLM_USE_V1 VLLM_USE_V2_MODEL_RUNNER VLLM_ENABLE_V1_MULTIPROCESSING VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
        VLLM_RPC_* VLLM_WORKER_* VLLM_ENGINE_* VLLM_RAY_* VLLM_USE_RAY_*
        VLLM_DP_* VLLM_PP_* VLLM_*DCP_* VLLM_DBO_COMM_SMS VLLM_*NCCL* VLLM_ALLREDUCE_* VLLM_SKIP_P2P_CHECK
        VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_DISTRIBUTED_USE_SPLIT_GROUP VLLM_REPLICATE_EMBED VLLM_ENABLE_GEMM_RS
        VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_GPU_NIC_PCIE_MAPPING VLLM_NIC_SELECTION_VARS VLLM_PROCESS_NAME_PREFIX
        VLLM_MQ_MAX_CHUNK_BYTES_MB VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_ALLOW_INSECURE_SERIALIZATION
        VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_KEEP_ALIVE_ON_ENGINE_DEATH
        VLLM_SLEEP_WHEN_IDLE VLLM_USE_SPINLOOP_EXT VLLM_LOGITS_PROCESSOR_THREADS VLLM_*RUST*
        VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    """),
    no_effect("the ranks of --tensor-parallel-size always share the experts out, in one fixed way", """
        --enable-expert-parallel --enable-ep-weight-filter --all2all-backend= --all2all-timeout-seconds=
        --enable-eplb --eplb-config= --eplb-window-size= --eplb-step-interval= --eplb-log-balancedness
        --num-redundant-experts= --expert-placement-strategy= --elastic-ep-max-dp-size=
        VLLM_DEEPEP* VLLM_ALL2ALL_BACKEND VLLM_ELASTIC_EP_*
    """),
    no_effect("it tunes how vLLM runs experts or recurrent layers, or is for a model that is refused at load", """
        --moe-backend= --max-expert-lora-rank=
        --enable-mixed-moe-lora-format --enable-moe-shared-loras --max-lora-cls-labels= --enable-hc-sp --engram-config=
        --mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend= --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds= --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size=
        --mamba-cache-mode= --enable-mamba-shared-prefix-checkpoint --replayssm-buffer-len= --use-replayssm
        --gdn-prefill-backend= --kda-prefill-backend= --kda-decode-backend= --sparse-indexer-topk-backend=
        --kv-sharing-fast-prefill --swa-bounded-replay --cohere-is-reasoning-model --cohere-format=
        VLLM_*MOE* VLLM_*SHARED_EXPERT* VLLM_MLA_DISABLE
        VLLM_SPARSE_INDEXER_* VLLM_USE_FUSED_MQA_TOPK VLLM_KIMI_K3_* VLLM_DSV41_EXPERT_COUNTS VLLM_GDN_DECODE_KERNEL
        VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE VLLM_SSM_CONV_STATE_LAYOUT
    """),
    no_effect("it is for images, audio or video, and a request with those gets an error", """
        --language-model-only --limit-mm-per-prompt= --allowed-local-media-path= --allowed-media-domains=...
        --enable-mm-embeds --media-io-kwargs= --mm-processor-kwargs= --trust-request-mm-kwargs --mm-processor-device=
        --mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache --mm-hasher-algorithm=
        --mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-encoder-tp-mode= --mm-encoder-attn-backend=
        --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-path=
        --mm-encoder-fp8-scale-save-margin= --mm-encoder-fp8-scale-save-every-wrap --interleave-mm-strings
        --enable-multimodal-encoder-data-parallel --skip-mm-profiling --video-pruning-rate= --video-pruning-method=
        --mm-tensor-ipc= --mm-tensor-refs-config= --mm-ipc-gpu-memory-gb= --mm-device-do-normalize
        --disable-chunked-mm-input --encoder-cache-size= --enable-tower-connector-lora --ec-transfer-config=
        --ec-events-config= --ec-manager-config=
        VLLM_MM_* VLLM_*MEDIA_* VLLM_*IMAGE_* VLLM_*AUDIO_* VLLM_VIDEO_* VLLM_EC_* VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
    """),
    no_effect("it is for a route or a field that we lack, and a request that uses it gets an error", """
        --trust-request-chat-template --enable-prompt-embeds --enable-prompt-token-ids --enable-trace-replay
        --logits-processor-pattern= --enable-tokenizer-info-endpoint --enable-scale-out --enable-flash-late-interaction
        --enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names=...
        --enable-nccl-comm-suspend --weight-transfer-config= --profiler-config= --max-prompt-adapters=
        --max-prompt-adapter-token=
        VLLM_SERVER_DEV_MODE VLLM_CHAT_TEMPLATE_FUEL VLLM_MAX_EMBED_DECODE_BYTES VLLM_ENABLE_COHERE_API
        VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT
        VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY
    """),
    no_effect("replicas share KV through a store, with no events or side channel", """
        --kv-events-config= VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES VLLM_NIXL_* VLLM_P2P_* VLLM_MOONCAKE_* VLLM_MORI*
    """),
    no_effect("a stream has no filler, and a response no fingerprint", """
        --sse-keep-alive-interval= --fingerprint-mode= --fingerprint-value=
    """),
    no_effect("it is for vLLM's own logs, metrics or debugging", """
        --max-log-len= --enable-log-outputs --enable-log-deltas --log-error-stack --aggregate-engine-logging
        --disable-access-log-for-endpoints= --enable-logging-iteration-details --show-hidden-metrics-for-version=
        --kv-cache-metrics --kv-cache-metrics-sample= --custom-histogram-buckets= --cudagraph-metrics
        --enable-mfu-metrics --per-request-spec-decode-metrics= --enable-layerwise-nvtx-tracing --jit-monitor-mode=
        --jit-monitor-verbose --watchdog-config=
        VLLM_LOGGING_STREAM VLLM_LOGGING_PREFIX VLLM_LOGGING_COLOR VLLM_LOG_* VLLM_DISABLE_LOG_LOGO
        VLLM_REQUEST_BODY_LOG_LEVEL VLLM_NO_DEPRECATION_WARNING VLLM_USAGE_* VLLM_*DEBUG* VLLM_*PROFIL*
        VLLM_TRACE_FUNCTION VLLM_GPU_SYNC_CHECK VLLM_COMPUTE_NANS_IN_LOGITS
    """),
    no_effect("it is for building vLLM, for its own files, or for other hardware", """
        VLLM_TARGET_DEVICE VLLM_MAIN_CUDA_VERSION VLLM_BUILD_* VLLM_DOCKER_BUILD_CONTEXT VLLM_IMAGE_TAG VLLM_CI_USE_S3
        VLLM_SKIP_VERSION_SUFFIX VLLM_TEST_* VLLM_CONFIG_ROOT VLLM_CACHE_ROOT VLLM_ASSETS_* VLLM_CUDART_SO_PATH
        VLLM_*CUDA_COMPATIBILITY* VLLM_ROCM_* VLLM_USE_AITER_* VLLM_XPU_* VLLM_XLA_* VLLM_TPU_* VLLM_*HPU_*
        VLLM_OPENVINO_* VLLM_ZENTORCH_*
    """),
)
# fmt: on
