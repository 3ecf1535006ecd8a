FROM localhost/base:1
RUN touch /tmp/a /var/tmp/b
RUN rm -rf /tmp/* /var/tmp/* && ls -A /tmp /var/tmp > /out
