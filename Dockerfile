# An image for `attnres launch jobset` and for xpk. docs/guides/tpus.md says how to build it.
FROM python:3.12-slim

# tpu, or cuda.
ARG ACCELERATOR=tpu

# The CUDA libraries come from pip. These let a container find the host's driver, on GKE and under Docker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1

COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[${ACCELERATOR},cloud,data]"

# `launch jobset` mounts the study file here.
WORKDIR /study
CMD ["attnres", "doctor"]
