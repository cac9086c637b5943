# docker build -t asyncllm .                                  for CPUs
# docker build -t asyncllm:cuda --build-arg DEVICE=cuda .     for NVIDIA GPUs
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ARG DEVICE=cpu
ARG EXTRAS=otel
ARG TORCH=torch==2.13.0
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
# Torch has a layer of its own, so that a change to the source does not download it again.
RUN python -m venv /opt/venv && case "$DEVICE" in \
      cpu) pip install "$TORCH" --index-url https://download.pytorch.org/whl/cpu ;; \
      cuda) pip install "$TORCH" ;; \
      *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac
COPY . /src
RUN if [ "$DEVICE" = cuda ]; then EXTRAS="cuda${EXTRAS:+,$EXTRAS}"; fi && pip install "/src[$EXTRAS]"

FROM ${PYTHON_IMAGE}
ARG DEVICE=cpu
# Triton compiles a small C launcher when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini $([ "$DEVICE" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home asyncllm \
    && install --directory --owner asyncllm --group asyncllm /cache
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
USER 1000
WORKDIR /home/asyncllm
EXPOSE 8000
# Process 1 ignores a signal that it has no handler for, so without tini a stop would wait until the model had loaded.
ENTRYPOINT ["tini", "--", "asyncllm", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
