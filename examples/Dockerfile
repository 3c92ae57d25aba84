FROM vllm/vllm-openai:v0.11.0
# The build fails if this image cannot serve the model on production's machine. The mounts leave nothing in it.
RUN --mount=type=bind,source=llmdoctor-bundle,target=/llmdoctor \
    --mount=type=bind,source=deploy/prod.json,target=/prod.json \
    /llmdoctor/bin/llmdoctor check --machine /prod.json -- vllm serve Qwen/Qwen3-8B --max-model-len 16k
