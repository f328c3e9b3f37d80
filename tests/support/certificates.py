import trustme

import eagerly as eg


def issue(folder, *hosts, authority=None, **options):
    """Issue a certificate for the hosts, and return its TLS settings.

    A new CA signs it unless `authority` is given. The options are passed to trustme's `issue_cert`.
    """
    folder.mkdir(exist_ok=True)
    authority = authority or trustme.CA()
    issued = authority.issue_cert(*hosts, **options)
    tls = eg.TLS(*(folder / f"{name}.pem" for name in ("ca", "cert", "key")))
    authority.cert_pem.write_to_path(tls.ca)
    issued.cert_chain_pems[0].write_to_path(tls.cert)
    issued.private_key_pem.write_to_path(tls.key)
    return tls
