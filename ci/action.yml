name: torchcert gate
description: Checks a training script, or certifies an implementation on the runner's GPUs, in the job's own Python environment.
inputs:
  run:
    description: To check a script, all that follows `torchcert run`. Quotes group words, and nothing is expanded.
    default: ""
  impl:
    description: To certify an implementation, a .py path, a module name or a bundled name.
    default: ""
  parts:
    description: The parts that it must claim, separated by spaces. Required with impl.
    default: ""
  allow-partial:
    description: Accept a narrowed run, such as one with --world-size 2 on two GPUs.
    default: "false"
  options:
    description: Further options of torchcert certify, separated by spaces.
    default: ""
  python:
    description: The interpreter that has torch and the implementation's dependencies.
    default: python
  artifact:
    description: The name under which the report is uploaded. Give one to each use, if a job has several.
    default: torchcert-report-${{ github.job }}-${{ strategy.job-index }}
runs:
  using: composite
  steps:
    - name: Check the inputs
      if: inputs.run == '' && inputs.impl == '' || inputs.run != '' && (inputs.impl != '' || inputs.parts != '' || inputs.options != '')
      shell: bash
      run: |
        echo "::error::Give either run, which holds all options of torchcert run, or impl and parts."
        exit 2
    - name: Install torchcert
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      # With the runner's torch pinned, pip fails where it would otherwise replace it.
      run: |
        "$PYTHON" -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' > "$RUNNER_TEMP/torch.txt"
        "$PYTHON" -m pip install -c "$RUNNER_TEMP/torch.txt" "$GITHUB_ACTION_PATH/.."
    - name: Check the script
      if: inputs.run != ''
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        RUN: ${{ inputs.run }}
      run: |
        "$PYTHON" -P "$GITHUB_ACTION_PATH/run_script.py" "$RUN" "$RUNNER_TEMP/torchcert-report"
    - name: Certify
      if: inputs.impl != ''
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        IMPL: ${{ inputs.impl }}
        PARTS: ${{ inputs.parts }}
        ALLOW_PARTIAL: ${{ inputs.allow-partial }}
        OPTIONS: ${{ inputs.options }}
      run: |
        set -f
        arguments=(--impl "$IMPL")
        for part in $PARTS; do arguments+=(--part "$part"); done
        for option in $OPTIONS; do arguments+=("$option"); done
        if [ "$ALLOW_PARTIAL" = true ]; then arguments+=(--allow-partial); fi
        "$PYTHON" "$GITHUB_ACTION_PATH/gate.py" "${arguments[@]}" --report "$RUNNER_TEMP/torchcert-report"
    - name: Upload the report
      if: always()
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/torchcert-report
