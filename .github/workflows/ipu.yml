# Runs `popsparse check-ipu` on the IPU Model. The report is the summary of the run.
name: IPU Model

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check-ipu:
    runs-on: ubuntu-latest
    container: graphcore/pytorch:3.3.0-ubuntu-20.04
    timeout-minutes: 300
    env:
      # A job bypasses the image's entry point, so it enables the SDK itself.
      ENABLE_SDK: /opt/setup-bash-env.sh
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        run: |
          apt-get update -qq
          DEBIAN_FRONTEND=noninteractive apt-get install -y -qq g++ python3-dev
          # shellcheck source=/dev/null
          source "$ENABLE_SDK"
          python3 -m pip install '.[ipu]'
      - name: Check
        run: |
          # shellcheck source=/dev/null
          source "$ENABLE_SDK"
          cd "$RUNNER_TEMP"  # so that Python finds the installed package, and not the checkout
          python3 -m popsparse_py check-ipu --ipu-model | tee -a "$GITHUB_STEP_SUMMARY"
