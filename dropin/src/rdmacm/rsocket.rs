//! rsockets, which we lack. With none to wait on, `rpoll` and `rselect` are libc's calls.

use crate::boundary::unsupported_minus_one;

export!("RDMACM_1.0" => libc::poll: rpoll);
export!("RDMACM_1.0" => libc::select: rselect);
export!("RDMACM_1.0" => unsupported_minus_one:
    rsocket rbind rlisten raccept rconnect rshutdown rclose
    rrecv rrecvfrom rrecvmsg rsend rsendto rsendmsg rread rreadv rwrite rwritev
    rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl riomap riounmap riowrite
);
export!("RDMACM_1.5" => unsupported_minus_one: repoll_create repoll_ctl repoll_wait);
