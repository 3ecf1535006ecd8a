FROM localhost/base:1 AS dev
RUN echo dev > /out
FROM dev
RUN echo prod > /out
