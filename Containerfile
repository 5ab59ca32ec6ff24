# The controller's image: podman build -t gpufleet .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/gpufleet && /opt/gpufleet/bin/pip install --no-cache-dir /source

FROM ${BASE}
# ssh refuses to run for a user who has no name.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/gpufleet-controller gpufleet
COPY --from=build /opt/gpufleet /opt/gpufleet
ENV PATH=/opt/gpufleet/bin:$PATH GPUFLEET_HOME=/var/lib/gpufleet-controller
USER 10001
EXPOSE 9477
ENTRYPOINT ["gpufleet"]
CMD ["controller", "/etc/gpufleet/fleet", "--listen=0.0.0.0:9477"]
