//! A tensor transport over RDMA, shared memory and TCP.
