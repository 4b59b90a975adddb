# Every change builds the packages, so that a tag is not their first try. A tag drafts a release.
name: Release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: ls "dist/mlx_paged-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz

  # There is no checkout here, so a wheel has only what the sdist holds.
  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Build with only the command-line tools
        run: python -m pip wheel --no-deps --wheel-dir dist ./*.tar.gz
        env:
          DEVELOPER_DIR: /Library/Developer/CommandLineTools
      - name: Check the wheel
        run: |
          python -m pip install dist/*-macosx_14_0_arm64.whl
          mlx-paged check --device cpu
      # A runner's GPU is virtual, and may lack the matrix instructions that every real one has.
      - name: Check it on the GPU
        run: mlx-paged check --device gpu
        continue-on-error: true
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  draft:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
