ARG REGISTRY
FROM ${REGISTRY}/rich:1
ENV TOOLS=${APP_HOME}/tools APP_HOME=/moved
COPY $NOTE $TOOLS/
RUN ls /srv/app/tools > /out
