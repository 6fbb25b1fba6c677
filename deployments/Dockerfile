# The image for Docker and Kubernetes work pools. See docs/guides/run-on-workers.md. From the repository's root:
#
#   docker build -f deployments/Dockerfile -t txnflow:cpu .
#   docker build -f deployments/Dockerfile -t txnflow:cuda --build-arg DEVICE=cuda .
FROM python:3.11-slim

# LightGBM needs libgomp, and torch.compile a compiler. tini passes SIGTERM on, and reaps killed stages.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libgomp1 tini \
    && rm -rf /var/lib/apt/lists/*

ARG DEVICE=cpu
ARG EXTRAS=delta,postgresql,sqlite
WORKDIR /src
COPY constraints.txt .
# PyPI's torch brings its own CUDA libraries, so the host needs only NVIDIA's driver.
RUN case "$DEVICE" in \
        cpu) pip install --no-cache-dir -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch ;; \
        cuda) pip install --no-cache-dir -c constraints.txt torch ;; \
        *) echo "DEVICE must be cpu or cuda" && exit 1 ;; \
    esac
COPY . .
RUN pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]"

RUN useradd --create-home --uid 1000 txnflow
USER 1000
WORKDIR /home/txnflow
# With `reschedule`, a container that is stopped lets its stage save, and its flow run goes to another worker.
ENV PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR=reschedule \
    TXNFLOW_CACHE=/home/txnflow/cache \
    DO_NOT_TRACK=true
ENTRYPOINT ["tini", "--"]
CMD ["txnflow", "--help"]
