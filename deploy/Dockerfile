# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile --target server -t tiphys:0.2.0-dev .
#   docker build -f deploy/Dockerfile --target executor -t tiphys-executor:0.2.0-dev .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release --workspace --bin tiphys \
    && install -D target/release/tiphys /out/tiphys \
    && scripts/static-executor /out/tiphys-executor --release \
    && dpkg-query --show libc6-dev >/out/glibc-version

# The executor is static, since it is copied into users' images. The rest of this image is for git inputs.
FROM debian:bookworm-slim AS executor
# ssh refuses to run as a user that has no name, and nss_wrapper gives one to any uid.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git libnss-wrapper openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --create-home tiphys
COPY --from=build /out/tiphys-executor /tiphys-executor
COPY --from=build /out/glibc-version /usr/share/common-licenses/LGPL-2.1 /usr/share/doc/tiphys/
COPY LICENSE deploy/NOTICE /usr/share/doc/tiphys/
# Root, as Argo's is, so that a step that runs as root owns its inputs. A step's runAsUser overrides it.
ARG EXECUTOR_USER=0
USER $EXECUTOR_USER
ENTRYPOINT ["/tiphys-executor"]

FROM gcr.io/distroless/cc-debian12:nonroot AS server
COPY --from=build /out/tiphys /usr/local/bin/tiphys
COPY LICENSE /usr/share/doc/tiphys/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/tiphys"]
