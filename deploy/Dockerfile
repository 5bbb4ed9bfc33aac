# Adds gpulb to a model server's image. From the top of the repository:
#   docker build -f deploy/Dockerfile --build-arg BASE=vllm/vllm-openai -t vllm-gpulb .
ARG BASE
# gpulb loads NVML at run time, so it cannot be static. Built here, it needs glibc 2.34 in BASE.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM ${BASE}
# Nothing below needs root or a shell, so the base's USER stays.
COPY --from=build /src/target/release/gpulb /usr/local/bin/gpulb
# A base with musl or too old a glibc fails here, and not on the GPU host.
RUN ["/usr/local/bin/gpulb", "--version"]
ENV GPULB_CONFIG=/etc/gpulb/config.yaml
EXPOSE 8000 8099
# The base may name another signal, which would not drain.
STOPSIGNAL SIGTERM
# The start period is for loading models.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["/usr/local/bin/gpulb", "health"]
ENTRYPOINT ["/usr/local/bin/gpulb"]
CMD ["run"]
