"""From a Dockerfile to an Apptainer definition: parse, expand, translate, emit."""
