FROM python:3.14-slim AS build
RUN python -m venv /opt/earmark
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip /opt/earmark/bin/pip install --constraint requirements.lock .
# A hub name, or `default` for the pinned model, puts that model in the image. Only the download is kept, and the
# first start optimizes it.
ARG EARMARK_IMAGE_MODEL=none
RUN models=/opt/earmark/share/earmark/models && mkdir -p "$models" \
    && EARMARK_MODELS_DIR="$models" EARMARK_EMBEDDING_MODEL="${EARMARK_IMAGE_MODEL#default}" \
        /opt/earmark/bin/earmark models pull \
    && rm -rf "$models/optimised" "$models/used" && chmod -R a+rX "$models"

FROM python:3.14-slim
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --create-home earmark && install -d --owner earmark /data /data/models
COPY --from=build /opt/earmark /opt/earmark
ENV PATH=/opt/earmark/bin:$PATH EARMARK_DATA_DIR=/data PYTHONUNBUFFERED=1
USER 10001
EXPOSE 8000
CMD ["earmark", "serve", "--host", "0.0.0.0"]
