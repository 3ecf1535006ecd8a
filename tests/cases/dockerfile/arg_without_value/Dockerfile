FROM localhost/base:1
ARG SUFFIX
ARG BASE_LIBS=arg
COPY f${SUFFIX} /opt/${SUFFIX:-plain}
RUN echo $BASE_LIBS > /out && ls /opt >> /out
