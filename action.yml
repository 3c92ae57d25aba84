name: llmdoctor
description: Checks that each LLM server in your deploy files will start, on a runner with no GPU.
inputs:
  file:
    description: Files or folders, one on each line. Kubernetes YAML, Compose, shell and sbatch scripts, or systemd units.
    required: true
  gpu:
    description: The hardware, such as 2xH100. Without it, a pod is judged for each card that its selectors allow.
  driver:
    description: The version of the GPU driver that goes with `gpu`.
  machine:
    description: A snapshot of the machine, in place of `gpu`.
  engine-version:
    description: The engine's release, where no image's tag gives it.
  image:
    description: An image whose real contents are judged.
  env:
    description: Variables for the files, as NAME=VALUE, one on each line. A file sees none of the runner's.
  fail-on:
    description: The verdict that fails the step, fail or warn.
  config:
    description: A config file. Without one none is read, since a pull request could change it.
outputs:
  report:
    description: The path of the JSON report.
    value: ${{ steps.check.outputs.report }}
runs:
  using: composite
  steps:
    - name: Install llmdoctor
      shell: bash
      run: |
        python3 -I -m venv "$RUNNER_TEMP/llmdoctor"
        "$RUNNER_TEMP/llmdoctor/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
    - name: Check the deploy
      id: check
      shell: bash
      # The inputs go through variables, so that the shell never reads one as code.
      env:
        INPUT_FILE: ${{ inputs.file }}
        INPUT_GPU: ${{ inputs.gpu }}
        INPUT_DRIVER: ${{ inputs.driver }}
        INPUT_MACHINE: ${{ inputs.machine }}
        INPUT_ENGINE_VERSION: ${{ inputs.engine-version }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_ENV: ${{ inputs.env }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_CONFIG: ${{ inputs.config }}
      run: |
        options=()
        while IFS= read -r path; do
          if [ -n "$path" ]; then options+=("--file=$path"); fi
        done <<< "$INPUT_FILE"
        if [ ${#options[@]} = 0 ]; then echo "::error::The input 'file' names nothing."; exit 2; fi
        add() { if [ -n "$2" ]; then options+=("--$1=$2"); fi; }
        add gpu "$INPUT_GPU"
        add driver "$INPUT_DRIVER"
        add machine "$INPUT_MACHINE"
        add engine-version "$INPUT_ENGINE_VERSION"
        add image "$INPUT_IMAGE"
        if [ -n "$INPUT_IMAGE" ]; then options+=(--yes); fi  # an engine's image is often over 10 GB
        while IFS= read -r variable; do add env "$variable"; done <<< "$INPUT_ENV"
        add fail-on "$INPUT_FAIL_ON"
        add config "$INPUT_CONFIG"
        if [ -z "$INPUT_CONFIG" ]; then options+=(--no-config); fi
        report="$RUNNER_TEMP/llmdoctor-report.json"
        echo "report=$report" >> "$GITHUB_OUTPUT"
        "$RUNNER_TEMP/llmdoctor/bin/llmdoctor" check "${options[@]}" --output "$report"
