# Adds hvd-debug to a training image that has Python 3.9+ with venv. From the repository's root:
#
#     pip wheel --no-deps --wheel-dir dist .
#     docker build --file deploy/container/Dockerfile --tag train:debug \
#         --build-arg TRAINING_IMAGE=train:latest --build-arg TRAINING_USER=1000 dist
ARG TRAINING_IMAGE
FROM ${TRAINING_IMAGE}

USER root
COPY hvd_debug-*.whl /opt/hvd-debug/
# An environment of its own, so that none of the training's packages changes. The link is where
# the shells of ssh and `kubectl exec` look.
RUN python3 -m venv /opt/hvd-debug \
    && /opt/hvd-debug/bin/pip install --no-cache-dir /opt/hvd-debug/*.whl \
    && ln -s /opt/hvd-debug/bin/hvd-debug /usr/local/bin/hvd-debug

# The user that the training image runs as. There is no default, so that it never becomes root.
ARG TRAINING_USER
RUN test -n "$TRAINING_USER" || { echo "Give --build-arg TRAINING_USER." >&2; exit 1; }
USER ${TRAINING_USER}
