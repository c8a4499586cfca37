"""Sends the two S3 requests that obstore cannot.

obstore hides the header that names a bucket's region, and fails a whole listing over one key that
is no path, such as `a//b`.
"""

import errno
import ssl
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote_plus, urlencode
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request
from xml.etree import ElementTree

from hudilike.compat import cached_property
from hudilike.errors import missing_extra
from hudilike.storage.bucket.aws import NoCredentialsError
from hudilike.storage.bucket.failures import DirectRequestError, Failure, find_region, is_redirect
from hudilike.storage.bucket.s3 import S3Settings

if TYPE_CHECKING:
    from obstore import ObjectMeta

_REGION_TIMEOUT_S = 5


@dataclass(frozen=True)
class ListingPage:
    """Part of a listing, with keys as they are stored. The last page has no `next_token`."""

    objects: "list[ObjectMeta]"
    prefixes: list[str]
    next_token: str | None


class DirectClient:
    """Asks for a bucket's region and lists its keys. botocore, which signs, is imported late."""

    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings

    def explain(self, failure: Failure) -> str | None:
        """Name the bucket's region, if the request failed because it went to another one."""
        if not failure.may_be_wrong_region:
            return None
        status, region = (failure.status, failure.region) if failure.region else self._location
        # Some stores name a region but take any, so a denial needs a redirect as well.
        is_cause = failure.errno != errno.EACCES or is_redirect(status)
        if not is_cause or region in (None, self._settings.region):
            return None
        return (
            f"the bucket is in {region}, not in {self._settings.region}; set the storage "
            f"option region, or AWS_REGION, to {region}"
        )

    def list_page(self, prefix: str, *, deep: bool, after: str, token: str | None) -> ListingPage:
        query = {
            "list-type": "2",
            "encoding-type": "url",  # XML cannot hold every character of a key.
            "prefix": prefix,
            "delimiter": None if deep else "/",
            "start-after": after,
            "continuation-token": token,
        }
        given = {name: value for name, value in query.items() if value}
        url = f"{self._settings.bucket_url}?{urlencode(given, quote_via=quote)}"
        response, body = self._get(url, self._sign(url), self._settings.timeout_s)
        if response.status != HTTPStatus.OK or b"<Error>" in body:
            raise DirectRequestError(
                Failure.of_answer(response.status, body.decode(errors="replace"))
            )
        try:
            return _parse_page(body)
        except ElementTree.ParseError:
            raise DirectRequestError(
                Failure(errno.EIO, "the listing is cut short", None, True)
            ) from None

    @cached_property
    def _location(self) -> tuple[int | None, str | None]:
        """The status and the region in S3's answer to an unsigned request, which names it too."""
        url = f"{self._settings.bucket_url}?list-type=2&max-keys=0"
        try:
            response, body = self._get(url, {}, min(_REGION_TIMEOUT_S, self._settings.timeout_s))
        except DirectRequestError:
            return None, None
        named = find_region(body.decode(errors="replace"))
        return response.status, response.getheader("x-amz-bucket-region", named)

    def _get(
        self, url: str, headers: dict[str, str], timeout_s: float
    ) -> tuple[HTTPResponse, bytes]:
        try:
            with self._opener.open(Request(url, headers=headers), timeout=timeout_s) as response:
                return response, response.read()
        except (OSError, HTTPException) as error:
            reason = f"the request failed: {error}"
            raise DirectRequestError(Failure(errno.EIO, reason, is_transient=True)) from None

    @cached_property
    def _opener(self) -> OpenerDirector:
        """An HTTP client that follows no redirect and raises for no status."""
        context = ssl.create_default_context()
        if bundle := self._settings.options.get("ca_bundle"):
            context.load_verify_locations(bundle)
        opener = OpenerDirector()
        for handler in (ProxyHandler(), HTTPHandler(), HTTPSHandler(context=context)):
            opener.add_handler(handler)
        return opener

    def _sign(self, url: str) -> dict[str, str]:
        if self._settings.is_on("skip_signature"):
            return {}
        if find_spec("botocore") is None:
            raise missing_extra("listing a folder with a key such as a//b", "s3")
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest("GET", url)
        if self._settings.is_on("request_payer"):
            request.headers["x-amz-request-payer"] = "requester"
        try:
            found = self._settings.credentials()
        except NoCredentialsError as error:
            failure = Failure(errno.EACCES, f"there are no credentials: {error}")
            raise DirectRequestError(failure) from None
        keys = Credentials(found["access_key_id"], found["secret_access_key"], found["token"])
        S3SigV4Auth(keys, "s3", self._settings.region).add_auth(request)
        return dict(request.headers)


def _parse_page(body: bytes) -> ListingPage:
    root = ElementTree.fromstring(body)
    is_encoded = root.findtext("{*}EncodingType") == "url"

    def key(element: ElementTree.Element, tag: str) -> str:
        text = element.findtext(tag, "")
        return unquote_plus(text) if is_encoded else text

    objects: list[ObjectMeta] = [
        {
            "path": key(found, "{*}Key"),
            "size": int(found.findtext("{*}Size", "")),
            "last_modified": datetime.fromisoformat(found.findtext("{*}LastModified", "")),
            "e_tag": found.findtext("{*}ETag"),
            "version": None,
        }
        for found in root.iterfind("{*}Contents")
    ]
    prefixes = [key(found, "{*}Prefix") for found in root.iterfind("{*}CommonPrefixes")]
    return ListingPage(objects, prefixes, root.findtext("{*}NextContinuationToken"))
