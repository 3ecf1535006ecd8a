FROM localhost/base:1
ENV A=${BASE_LIBS:+"$BASE_LIBS:"}x B=${UNSET:-"it's {{ a }}"}
WORKDIR $BASE_LIBS/w
CMD ["sh", "-c", "pwd; echo $A $B"]
