name: Test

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
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, test-beside, test-versions, test-all]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install micromamba, which brings llama.cpp and the newest Python
        if: matrix.target == 'test-all' || matrix.target == 'test-versions'
        uses: mamba-org/setup-micromamba@v2
      - name: Install the proxies that tests put in front of the server
        if: startsWith(matrix.target, 'test')
        run: sudo apt-get update && sudo apt-get install -y haproxy nginx-light
      - name: Keep the small models that tests fetch
        if: startsWith(matrix.target, 'test')
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.target }}-${{ hashFiles('tests/support.py') }}
      - run: make --keep-going ${{ matrix.target }}
