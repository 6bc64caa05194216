name: Release

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [pyproject.toml, .github/workflows/release.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: Build the wheel and try it
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag and the changelog name this version
        run: |
          version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
          grep -qx "## $version" CHANGELOG.md
          [ "$GITHUB_REF_TYPE" != tag ] || [ "$GITHUB_REF_NAME" = "v$version" ]
      - run: make test-wheel
      - run: .venvs/uv/bin/uv build --out-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
