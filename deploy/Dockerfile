# From the repository's root: docker build --file deploy/Dockerfile --tag spanloom .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package spanloom --package spanloom-triton

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/spanloom /usr/local/bin/
# For a Triton image to copy.
COPY --from=build /source/target/release/libspanloom_triton.so /usr/local/lib/
COPY deploy/spanloom.toml /etc/spanloom/
# Compiling the plugins here makes the start quick on a processor like the builder's. On another, each
# start compiles them again. The cache must belong to the user who runs.
RUN install --directory --owner 65532 --group 65532 --mode 700 /var/cache/spanloom /var/lib/spanloom
USER 65532:65532
ENV XDG_CACHE_HOME=/var/cache XDG_STATE_HOME=/var/lib SPANLOOM_CONFIG=/etc/spanloom/spanloom.toml
RUN spanloom check
EXPOSE 4317 4318 4400 4401 9464
ENTRYPOINT ["spanloom"]
CMD ["collect"]
