# Builds the wheel of a tag for Linux with glibc 2.28 or newer, and attaches it to the tag's release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          working-directory: crates/python
          manylinux: "2_28"
          args: --out dist
      - name: Add the fixed kernels
        run: scripts/add-kernels crates/python/dist/*.whl
      - name: Run a query from the wheel
        run: |
          pip install crates/python/dist/*.whl
          datafusion-cuda --cuda-mode off -c 'SELECT sum(value) FROM range(10)'
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" crates/python/dist/*.whl --generate-notes
