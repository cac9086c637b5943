"""The flags and variables that ten public Helm charts and Compose files start vLLM with.

MODEL stands for the model, FOLDER for a volume, and STORE for an LMCache server. A chart's are as it renders them.
"""

from typing import NamedTuple


class Deployment(NamedTuple):
    source: str  # a repository on GitHub, and a path in it
    flags: str
    variables: str = ""
    ignored: str = ""
    refused: str = ""


DEPLOYMENTS = [
    Deployment(
        "vllm-project/vllm examples/online_serving/chart-helm/values.yaml",
        "MODEL --served-model-name opt-125m --enforce-eager --dtype bfloat16 --block-size 16 "
        "--host 0.0.0.0 --port 8000",
    ),
    Deployment(
        "vllm-project/production-stack helm, with tutorials/assets/values-06-shared-storage.yaml",
        "MODEL --host 0.0.0.0 --port 8000 --enable-prefix-caching --max-model-len 16384 "
        '--kv-transfer-config {"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}',
        "VLLM_RPC_TIMEOUT=1000000 PROMETHEUS_MULTIPROC_DIR=FOLDER LMCACHE_LOG_LEVEL=DEBUG "
        "LMCACHE_USE_EXPERIMENTAL=True LMCACHE_LOCAL_CPU=True LMCACHE_MAX_LOCAL_CPU_SIZE=20 "
        "LMCACHE_REMOTE_URL=STORE LMCACHE_REMOTE_SERDE=naive",
        ignored="VLLM_RPC_TIMEOUT",
    ),
    Deployment(
        "castai/helm-charts charts/castai-hosted-model/child-charts/vllm",
        "MODEL --served-model-name=mine --trust-remote-code --task=generate --dtype=half --kv-cache-dtype=auto "
        "--enable-chunked-prefill --max-num-batched-tokens=10000 --download-dir=FOLDER "
        "--show-hidden-metrics-for-version=0.10",
        "VLLM_IMAGE_FETCH_TIMEOUT=60",
        ignored="--show-hidden-metrics-for-version VLLM_IMAGE_FETCH_TIMEOUT",
    ),
    Deployment(
        "substratusai/kubeai charts/models/values.yaml, llama-3.1-8b-instruct-cpu",
        "--model=MODEL --max-model-len=32768 --max-num-batched-token=32768",
        "VLLM_CPU_KVCACHE_SPACE=4",
        ignored="VLLM_CPU_KVCACHE_SPACE",
    ),
    Deployment(
        "opea-project/GenAIInfra helm-charts/common/vllm",
        "--enforce-eager --dtype auto --model MODEL --host 0.0.0.0 --port 2080 --download-dir FOLDER",
    ),
    Deployment(
        "opea-project/GenAIExamples ChatQnA/docker_compose/intel/cpu/xeon/compose.yaml",
        "--model MODEL --host 0.0.0.0 --port 80",
        "VLLM_TORCH_PROFILER_DIR=/mnt",
        ignored="VLLM_TORCH_PROFILER_DIR",
    ),
    Deployment(
        "NapthaAI/node docker-compose.vllm.yml, vllm-0",
        "MODEL --enable-prefix-caching --enable-chunked-prefill --gpu-memory-utilization 0.98 --max-model-len 131072 "
        "--enable-auto-tool-choice --tool-call-parser hermes",
    ),
    Deployment(
        "davidamacey/OpenTranscribe docker-compose.vllm.yml",
        "--model MODEL --served-model-name gpt-oss-20b --max-model-len 131000 --gpu-memory-utilization 0.95 "
        "--async-scheduling --swap-space 32 --max-num-seqs 2",
        "VLLM_WORKER_MULTIPROC_METHOD=spawn VLLM_LOGGING_LEVEL=INFO VLLM_ATTENTION_BACKEND=TRITON_ATTN_VLLM_V1",
        ignored="--swap-space VLLM_ATTENTION_BACKEND VLLM_WORKER_MULTIPROC_METHOD",
    ),
    Deployment(
        "OS2sandbox/memoctopus-mvp docker-compose.vllm.yml, vllm-chat",
        "--model MODEL --reasoning-parser qwen3 --gpu-memory-utilization 0.75 --max-num-seqs 4 --max-model-len 65536 "
        "--dtype bfloat16",
    ),
    Deployment(
        "BjornMelin/ai-job-scraper docker-compose.vllm.yml",
        "--model MODEL --quantization fp8 --max-model-len 8192 --gpu-memory-utilization 0.9 --swap-space 4 "
        "--enable-prefix-caching --max-num-seqs 128 --disable-log-requests --port 8000 --host 0.0.0.0 "
        "--served-model-name Qwen3-4B-Instruct-2507-FP8 --enable-chunked-prefill --max-num-batched-tokens 2048 "
        "--kv-cache-dtype fp8 --trust-remote-code",
        "VLLM_LOGGING_LEVEL=INFO VLLM_API_KEY=vllm-server-key",
        ignored="--swap-space",
    ),
]
