"""The settings of Amazon S3 and of the stores that speak its protocol."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from obstore.store import S3Store

from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError
from hudilike.storage.bucket.aws import AwsCredentials, has_profiles, read_profile
from hudilike.storage.bucket.settings import COMMON_OPTIONS, Settings, is_true, merge

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_STORE_OPTIONS = (
    "endpoint_url",
    "region",
    "request_payer",
    "server_side_encryption",
    "skip_signature",
    "sse_kms_key_id",
    "virtual_hosted_style_request",
)
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


@dataclass(frozen=True)
class S3Settings(Settings):
    cloud = "S3"
    example = "s3://bucket/folder/table"
    option_names = frozenset({*COMMON_OPTIONS, *_KEYS, *_STORE_OPTIONS, "profile"})
    secret_options = _KEYS
    option_prefix = "aws_"
    aliases: ClassVar = {
        "default_region": "region",
        "endpoint": "endpoint_url",
        "endpoint_url_s3": "endpoint_url",
        "profile_name": "profile",
        "token": "session_token",
    }
    # AWS_PROFILE is left to botocore, since it yields to keys in variables and the option does not.
    variables = (
        *("AWS_DEFAULT_REGION", "AWS_ENDPOINT", "AWS_TOKEN"),
        *(f"AWS_{name.upper()}" for name in option_names - {"profile"}),
        "AWS_ENDPOINT_URL_S3",
    )
    keys_per_delete = 1000

    @classmethod
    def parse(cls, location: str, given: Mapping[str, str]) -> Self:
        bucket, prefix = cls._split(location)
        options = merge(cls._read_options(given), cls._read_variables(), [*_KEYS, "profile"])
        return cls(bucket, prefix, read_profile(options.get("profile")) | options)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[\w-]*", self.region, re.ASCII):
            raise InvalidInputError("the S3 region must be a name such as us-east-1")
        self._check_printable(_KEYS)
        found = list(self._pick(_KEYS))
        if found and found[:2] != list(_KEYS[:2]):
            raise InvalidInputError("S3 credentials need both access_key_id and secret_access_key")
        if not (found or self.is_on("skip_signature") or _may_find_credentials()):
            raise InvalidInputError(
                "there are no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "set up a profile, or pass storage_options"
            )

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    @property
    def region(self) -> str:
        return self.options.get("region", "us-east-1")

    @property
    def bucket_url(self) -> str:
        """The bucket's address, formed as obstore forms it."""
        amazon = f"s3.{self.region}.amazonaws.com"
        if self.is_on("virtual_hosted_style_request"):
            return f"{self.endpoint or f'https://{self.bucket}.{amazon}'}/"
        return f"{self.endpoint or f'https://{amazon}'}/{self.bucket}"

    @cached_property
    def credentials(self) -> AwsCredentials:
        return AwsCredentials(self._pick(_KEYS), self.options.get("profile"), self.region)

    def _open_store(self, **arguments: Any) -> S3Store:
        config: Any = self._pick(_STORE_OPTIONS) | {"conditional_put": "etag"}
        if self.endpoint:
            config["aws_endpoint_url_s3"] = config["endpoint_url"]
        provider = None if self.is_on("skip_signature") else self.credentials
        return S3Store(self.bucket, config=config, credential_provider=provider, **arguments)

    def _secrets(self) -> list[str]:
        return [*super()._secrets(), *self.credentials.handed_out]


def _may_find_credentials() -> bool:
    has_instance_role = not is_true(os.getenv("AWS_EC2_METADATA_DISABLED"))
    return has_instance_role or has_profiles() or any(map(os.getenv, _ROLE_VARIABLES))
