# A tag such as v0.2.0 publishes Linux binaries, wheels and an image, for amd64 and arm64.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with: {args: --release --locked --out dist, manylinux: "2_28"}
      - name: Try the wheel, and pack its binary
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          test "$("$RUNNER_TEMP/venv/bin/tokenclock" --version)" = "tokenclock ${GITHUB_REF_NAME#v}"
          sudo chown -R "$USER" dist
          archive="tokenclock-$GITHUB_REF_NAME-linux-$ARCH.tar.gz"
          tar -czf "dist/$archive" LICENSE -C "$RUNNER_TEMP/venv/bin" tokenclock
          cd dist && sha256sum "$archive" > "$archive.sha256"
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: dist}
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - name: Push this architecture's image
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH"
          docker build -t "$image" . && docker push "$image"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - name: Join the images, and publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker buildx imagetools create -t "$image" "$image-amd64" "$image-arm64"
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
