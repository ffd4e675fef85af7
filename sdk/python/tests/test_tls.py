"""The server has a certificate of its own, which SSL_CERT_FILE names."""

import os
from unittest.mock import patch

from embercell import TransportError
from flavours import do, in_both_flavours, rest


@in_both_flavours
class Tls:
    async def test_a_private_certificate_is_trusted_only_if_it_is_named(self) -> None:
        self.assertEqual((await do(self.client.uploads.create("secure"))).size_bytes, 6)
        with patch.dict(os.environ):
            del os.environ["SSL_CERT_FILE"]
            stranger = self.connect()
        with self.raises(TransportError, "unreachable") as caught:
            await rest(stranger.uploads.list())
        self.assertIn("certificate", caught.exception.detail)
