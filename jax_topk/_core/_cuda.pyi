description: str
ffi_version: tuple[int, int]

def handlers() -> dict[str, object]: ...
