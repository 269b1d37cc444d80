# Needs a self-hosted runner that is labelled with its target's name. It must have that target's
# compiler, and a Python with the GPU's build of torch and any rivals to be timed.
# Pull requests do not start it, since they would run a stranger's code on that machine.
name: gpu

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      target:
        description: The runner's label, such as gfx942
        default: sm90

permissions:
  contents: read

env:
  TARGET: ${{ inputs.target || 'sm90' }}

jobs:
  gate-and-perf:
    runs-on: [self-hosted, linux, "${{ inputs.target || 'sm90' }}"]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Install the tools
        run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install --upgrade pip
          "$RUNNER_TEMP/venv/bin/pip" install nox --group test
      - name: Build and install the wheels
        run: |
          nox --no-venv -s "build-$TARGET"
          pip install dist/*.whl
          mkdir -p build/perf
      - name: Gate
        run: |
          xsplit info
          # Named, so that falling back to Triton fails.
          case $TARGET in gfx*) native=hip ;; *) native=cuda ;; esac
          xsplit check --backend "$native" --report build/perf/gate-native.json
          xsplit check --backend triton --report build/perf/gate-triton.json
      - name: Gate and time the twins
        if: env.TARGET == 'sm90'
        run: |
          for twin in $(python -m xsplit_build targets --twins); do
            python -m xsplit_build kernels "$twin"
            xsplit check --backend cuda --kernels "build/$twin/kernels" --report "build/perf/gate-$twin.json"
          done
          python -m perf twins
      - name: The other tests that need a GPU
        run: python -m pytest -m gpu --deselect tests/backends/test_gate.py::test_gpu_backend
      - name: Perf
        run: |
          python -m perf real_input
          python -m perf survey --triton
          python -m perf model
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ env.TARGET }}
          path: build/perf/*.json
