# Build the image from the repository's root: docker build -f deploy/Dockerfile -t eagerly .
FROM python:3.12 AS build
COPY pyproject.toml hatch_build.py README.md /source/
COPY protos /source/protos
COPY core /source/core
COPY coordination /source/coordination
COPY server /source/server
COPY client /source/client
RUN python -m venv /opt/eagerly && /opt/eagerly/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/eagerly /opt/eagerly
RUN install -d -o 10001 -g 10001 /mnt/state
ENV PATH=/opt/eagerly/bin:$PATH
USER 10001:10001
ENTRYPOINT ["eagerly"]
CMD ["--help"]
