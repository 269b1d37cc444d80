name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        target: [sm80, sm90, sm100, sm120, gfx942, gfx950]
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: pip install nox
      - shell: bash
        run: |
          source .ci/compilers.sh
          nox -s build-${{ matrix.target }}
      - uses: actions/upload-artifact@v5
        with:
          name: xsplit-${{ matrix.target }}
          path: dist/*.whl
          if-no-files-found: error
