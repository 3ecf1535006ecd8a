FROM localhost/base:1
ARG FILES
ADD ${FILES}/hello.txt /opt/
ADD ${FILES}/tool.tar.gz /opt/kept
