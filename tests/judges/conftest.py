from tests.storage.minio import minio  # noqa: F401
