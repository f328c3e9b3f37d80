import trustme

import eagerly as eg


def issue(folder, *hosts, authority=None, **options):
    """A certificate for these hosts, from a new CA unless one is given. The options go to trustme's `issue_cert`."""
    folder.mkdir(exist_ok=True)
    authority = authority or trustme.CA()
    issued = authority.issue_cert(*hosts, **options)
    tls = eg.TLS(*(folder / f"{name}.pem" for name in ("ca", "cert", "key")))
    authority.cert_pem.write_to_path(tls.ca)
    issued.cert_chain_pems[0].write_to_path(tls.cert)
    issued.private_key_pem.write_to_path(tls.key)
    return tls
