"""Failures with the same exit codes as torchkiln's own."""


class BenchError(Exception):
    exit_code = 2

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class UsageError(BenchError):
    exit_code = 1


class DeviceError(BenchError):
    exit_code = 6


class UserCodeError(BenchError):
    exit_code = 4
