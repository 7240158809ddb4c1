# Build from the root of a clone; docs/kubernetes.md has the commands. The targets are cuda and cpu.
ARG BASE=python:3.11-slim

FROM ${BASE} AS dependencies
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Give PyTorch's CPU index for the cpu target. The default torch is the CUDA build, with its libraries and Triton.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/voxmesh/bin:$PATH
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/voxmesh \
    && pip install -c constraints.txt torch
COPY pyproject.toml deploy/requirements.py ./
RUN python requirements.py otlp webrtc wyoming > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

# The project has a layer of its own, so after a change of the code a node pulls megabytes and not gigabytes.
FROM dependencies AS project
COPY hatch_build.py README.md ./
COPY shared shared
COPY services services
RUN pip install --no-deps --root /project .
# An install only warns when the native kernels do not compile.
RUN [ "$(uname -m)" != x86_64 ] || ls /project/opt/voxmesh/lib/python*/site-packages/voxmesh/kernels/cpu/libavx2.so

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home voxmesh \
    && install -d -o voxmesh -g voxmesh /models
# On this host, `serve` starts only with VOXMESH_API_KEY, --api-keys or --allow-anonymous.
ENV PATH=/opt/voxmesh/bin:$PATH HF_HOME=/models VOXMESH_HOST=0.0.0.0
WORKDIR /tmp
EXPOSE 8000 50051
ENTRYPOINT ["voxmesh"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=dependencies /opt/voxmesh /opt/voxmesh
COPY --from=project /project/opt/voxmesh /opt/voxmesh
RUN python -c "import torch, triton; assert torch.version.cuda, 'this torch has no CUDA'"
# The host supplies the driver. Some clusters mount it at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM runtime AS cpu
COPY --from=dependencies /opt/voxmesh /opt/voxmesh
COPY --from=project /project/opt/voxmesh /opt/voxmesh
USER 10001:10001
