name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  targets:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.table.outputs.names }}
    steps:
      - uses: actions/checkout@v5
      - id: table
        shell: bash
        run: |
          names=$(python3 -m xsplit_build targets | jq --raw-input . | jq --slurp --compact-output .)
          echo "names=$names" >>"$GITHUB_OUTPUT"

  wheel:
    needs: targets
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(needs.targets.outputs.names) }}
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
