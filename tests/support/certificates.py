import trustme

import eagerly as eg


def issue(folder, *hosts):
    """A new CA, and a certificate from it for these hosts."""
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    issued, tls = authority.issue_cert(*hosts), eg.TLS(*(folder / f"{name}.pem" for name in ("ca", "cert", "key")))
    authority.cert_pem.write_to_path(tls.ca)
    issued.cert_chain_pems[0].write_to_path(tls.cert)
    issued.private_key_pem.write_to_path(tls.key)
    return tls
