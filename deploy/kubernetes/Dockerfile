# From the repository's root:  docker build -f deploy/kubernetes/Dockerfile -t daskgen:0.1.0 .
FROM python:3.14-slim

COPY pyproject.toml README.md /source/
COPY daskgen /source/daskgen
# Without bytecode every start takes seconds longer. The base image has none for its own library.
RUN pip install --no-cache-dir --compile '/source[s3]' bokeh jupyterlab \
    && python -m compileall -q -x 'site-packages|/tests?/' /usr/local/lib/python3.14 \
    && useradd --create-home --uid 1000 daskgen
COPY deploy/study.sh /usr/local/bin/

# Each container compiles the kernels for its own processor, on its own disk.
ENV NUMBA_CACHE_DIR=/tmp/numba DASK_CONFIG=/etc/daskgen/tls/dask.yaml
USER 1000
WORKDIR /data
