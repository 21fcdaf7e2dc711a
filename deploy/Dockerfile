# check=skip=RedundantTargetPlatform

# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile --target server -t tiphys:0.2.0 .
#   docker build -f deploy/Dockerfile --target executor -t tiphys-executor:0.2.0 .
#
# --platform takes linux/amd64 and linux/arm64. Rust is cross-compiled, and only the executor's packages are
# installed under emulation. Each stage names its platform, since Debian 12's buildah keeps that of the one before.

FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG BUILDARCH
ARG TARGETARCH
# The executor links glibc statically. So this takes the target's own, with its security updates, and leaves out
# the older copy that a cross compiler recommends.
RUN case $TARGETARCH in \
        amd64) echo x86_64-unknown-linux-gnu ;; \
        arm64) echo aarch64-unknown-linux-gnu ;; \
        *) echo "Tiphys is not built for $TARGETARCH" >&2 && exit 1 ;; \
    esac >/rust-target \
    && if [ "$TARGETARCH" != "$BUILDARCH" ]; then compiler=gcc-$(sed 's/-unknown//; s/_/-/' /rust-target); fi \
    && dpkg --add-architecture "$TARGETARCH" \
    && apt-get update \
    && apt-get install --yes --no-install-recommends "libc6-dev:$TARGETARCH" $compiler \
    && rustup target add "$(cat /rust-target)"
ENV CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=x86_64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    CARGO_INCREMENTAL=0
WORKDIR /src
COPY . .
# Cargo's profile. `dev` builds sooner, and is too slow for real use.
ARG PROFILE=release
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    target=$(cat /rust-target) \
    && if [ "$PROFILE" = dev ]; then folder=debug; else folder=$PROFILE; fi \
    && cargo build --locked --profile "$PROFILE" --target "$target" --workspace --bin tiphys \
    && install -D "target/$target/$folder/tiphys" /out/tiphys \
    && scripts/static-executor /out/tiphys-executor --profile "$PROFILE" --target "$target" \
    && dpkg-query --show "libc6-dev:$TARGETARCH" >/out/glibc-version

# The command line alone, for `--output DIR`.
FROM --platform=$TARGETPLATFORM scratch AS program
COPY --from=build /out/tiphys /
COPY LICENSE /

# The executor is static, since it is copied into users' images. The rest of this image is for git inputs.
FROM --platform=$TARGETPLATFORM debian:bookworm-slim AS executor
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

FROM --platform=$TARGETPLATFORM gcr.io/distroless/cc-debian12:nonroot AS server
COPY --from=build /out/tiphys /usr/local/bin/tiphys
COPY LICENSE /usr/share/doc/tiphys/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/tiphys"]
