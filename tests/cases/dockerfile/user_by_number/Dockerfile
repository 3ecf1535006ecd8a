FROM localhost/base:1
RUN touch /out && chmod 666 /out
WORKDIR /opt
USER 4321:99
RUN echo $(id -u) $(id -g) $(pwd) >> /out
