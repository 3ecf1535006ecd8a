FROM localhost/base:1 AS build
RUN mkdir -p /a/b/c && echo 1 > /a/b/c/one.so && echo 2 > /a/b/two.txt

FROM localhost/base:1
COPY --parents --from=build /a/b/c/*.so /staged/
COPY --parents src/./pkg/deep /pivot/
COPY --parents --exclude=**/*.md src/pkg top.txt /both/
COPY --from=build --exclude=**/*.txt /a /some/
