gate:
  image:
    name: $CI_REGISTRY_IMAGE:$CI_COMMIT_SHA
    entrypoint: [""]
  script:
    - >
      llmdoctor-bundle/bin/llmdoctor check --machine deploy/prod.json -o report.xml -o report.json
      -- vllm serve Qwen/Qwen3-8B --max-model-len 16k
  artifacts:
    when: always
    paths: [report.json]
    reports:
      junit: report.xml
