"""Asks a server for its metrics, to see which credentials it accepts."""

import ssl
import urllib.error
import urllib.request


def http_status(server, token="", tls=None):
    context = tls and ssl.create_default_context(cafile=tls.ca)
    if tls:
        context.load_cert_chain(tls.cert, tls.key)
    url = f"{'https' if tls else 'http'}://{server.http_address}/metrics"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"}), context=context
        ) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code
