# Any Debian-like image with Python 3.14 or later and its venv module.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
WORKDIR /source
COPY constraints.txt pyproject.toml ./
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir -c constraints.txt uv
RUN python3 -m venv --without-pip /opt/depute
ENV VIRTUAL_ENV=/opt/depute UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
# Dependencies first, so that a change to the code does not install them again.
RUN /opt/uv/bin/uv pip install -c constraints.txt -r pyproject.toml --extra demo --extra embeddings --extra models --extra metrics --extra otel --extra mcp --extra notify --extra postgres
COPY . .
RUN /opt/uv/bin/uv pip install -b constraints.txt --no-deps .

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home depute && install -d -o depute -g depute /data
COPY --from=build /opt/depute /opt/depute
WORKDIR /app
COPY --chown=10001:10001 agents agents
ENV PATH=/opt/depute/bin:$PATH
ENV DEPUTE_DATA=/data DEPUTE_HOST=0.0.0.0 DEPUTE_PORT=8000
# The chooser's model and vectors, in the broker's volume.
ENV HF_HOME=/data/broker/huggingface
USER 10001:10001
EXPOSE 8000
CMD ["depute", "up"]
