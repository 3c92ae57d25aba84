name: deploy gate
on: [pull_request]
jobs:
  gate:
    runs-on: ubuntu-latest
    container: registry.example.com/llm-server:candidate
    steps:
      - uses: actions/checkout@v4
      # The bundle is unpacked here by an earlier step, or is part of the repository.
      - name: Judge the image for production
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >
          llmdoctor-bundle/bin/llmdoctor check --machine deploy/prod.json -o report.json
          -- vllm serve Qwen/Qwen3-8B --max-model-len 16k
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: llmdoctor
          path: report.json
