name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"  # ci/engines takes 3.11 or 3.12
      # The scripts use a PyTorch that is already there. PyPI's would bring gigabytes of CUDA to a runner with no GPU.
      - run: python -m pip install --index-url https://download.pytorch.org/whl/cpu torch==2.13.0+cpu
      - run: .ci/run
