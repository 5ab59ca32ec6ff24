"""Image references: mirrors and digests."""

_DEFAULT_REGISTRY = "docker.io"


def image_reference(image: str, registry: str | None = None, digest: str | None = None) -> str:
    """The full name to pull. Podman refuses a name with no registry unless a person is there to choose."""
    first, slash, rest = image.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        origin, path = first, rest
    else:
        origin, path = _DEFAULT_REGISTRY, image if slash else f"library/{image}"
    if digest:
        path = f"{path.partition('@')[0].partition(':')[0]}@{digest}"
    return f"{registry or origin}/{path}"
