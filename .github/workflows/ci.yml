name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.13", "2.14"]
    env:
      TORCH: ${{ matrix.torch }}
      LONG: ${{ github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make setup
      - run: make lint
      - run: make test
        timeout-minutes: 30
      - run: make test-slow ARGS=--ignore=tests/hosts
        timeout-minutes: 40
      - if: env.LONG == 'true'
        run: make test-long ARGS=--ignore=tests/hosts
      - name: Test several hosts, as root, who may make network namespaces
        if: env.LONG == 'true'
        run: sudo --preserve-env make test-long ARGS='tests/hosts -rs'
