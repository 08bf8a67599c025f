# The runtime image needs only glibc and libgcc, at least as new as the build image's.
ARG BUILD_IMAGE=rust:1.95-trixie
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian13

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release && strip target/release/tokenclock

FROM ${RUNTIME_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/tokenclock /usr/local/bin/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV TOKENCLOCK_LISTEN=:8080 TOKENCLOCK_ADMIN_LISTEN=:9464
EXPOSE 8080 9464
ENTRYPOINT ["/usr/local/bin/tokenclock"]
CMD ["serve"]
