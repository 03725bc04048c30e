FROM python:3.14-slim

WORKDIR /src
COPY pyproject.toml README.md ./
COPY app app
COPY miner miner
COPY online_model online_model
COPY simulator simulator
COPY streams streams
RUN pip install --no-cache-dir ".[faust,large,registry]" \
    && groupadd --gid 10001 nextclick \
    && useradd --uid 10001 --gid 10001 --create-home nextclick \
    && install -d -o nextclick /state /cache

# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/nextclick
# The installed package is read-only for this user, so compiled code and the workers' model files are cached here.
ENV NUMBA_CACHE_DIR=/cache XDG_CACHE_HOME=/cache
ENTRYPOINT ["nextclick"]
