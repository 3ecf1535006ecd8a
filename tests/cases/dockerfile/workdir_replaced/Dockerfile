FROM localhost/base:1
WORKDIR /app
RUN echo old > f && mv /app /old && mkdir /app && echo new > /app/f
RUN cat f > /out
