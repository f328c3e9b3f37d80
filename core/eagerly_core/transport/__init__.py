"""The one transport that clients, workers, coordinators and their agents use to exchange frames.

A `Comm` is a two-way stream of frames. It is either a gRPC streaming call (`GrpcComm`) or a plain socket that was
negotiated by a gRPC call (`SocketComm`, the "direct link"). A `Connector` opens comms and a `Listener` accepts them.
A session is the state of an exchange that outlasts any one comm. A `Reconnector` keeps a session attached to a comm,
and opens a new comm whenever the current one breaks.

One thread, the I/O loop, owns every object in this package. Other threads may call only `Comm.flush` and the
functions of `io_loop`. The modules `codec`, `cipher` and `states` do no I/O.
"""
