//! Socket addresses, to and from C.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use softverbs_device::Errno;

use crate::boundary::Outcome;
use crate::process;

/// A program's `struct sockaddr *`: NULL, or as long as its family says.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct CAddress(*const sockaddr);

impl CAddress {
    /// # Safety
    ///
    /// `address` must be NULL or a socket address, for as long as the result is used.
    pub(super) unsafe fn new(address: *const sockaddr) -> Self {
        Self(address)
    }

    pub(super) fn required(self, call: &'static str) -> Outcome<SocketAddr> {
        let missing =
            || process::refuse(call, Errno::EINVAL, "the address is NULL or has no family");
        self.optional(call)?.ok_or_else(missing)
    }

    pub(super) fn optional(self, call: &'static str) -> Outcome<Option<SocketAddr>> {
        if self.0.is_null() {
            return Ok(None);
        }
        // SAFETY: every socket address begins with its family.
        let family = unsafe { self.0.cast::<libc::sa_family_t>().read_unaligned() };
        Ok(Some(match family.into() {
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => {
                // SAFETY: the family says so.
                let c = unsafe { self.0.cast::<sockaddr_in>().read_unaligned() };
                let ip = Ipv4Addr::from(c.sin_addr.s_addr.to_ne_bytes());
                (ip, u16::from_be(c.sin_port)).into()
            }
            libc::AF_INET6 => {
                // SAFETY: the family says so.
                let c = unsafe { self.0.cast::<sockaddr_in6>().read_unaligned() };
                let (ip, port) = (
                    Ipv6Addr::from(c.sin6_addr.s6_addr),
                    u16::from_be(c.sin6_port),
                );
                SocketAddrV6::new(ip, port, c.sin6_flowinfo, c.sin6_scope_id).into()
            }
            _ => {
                let cause = format!("address family {family} is not AF_INET or AF_INET6");
                return Err(process::refuse(call, Errno::EAFNOSUPPORT, cause));
            }
        }))
    }
}

pub(super) fn store(address: SocketAddr, place: &mut sockaddr_storage) {
    let place: *mut sockaddr_storage = place;
    match address {
        SocketAddr::V4(address) => {
            let c = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr {
                    s_addr: u32::from_ne_bytes(address.ip().octets()),
                },
                sin_zero: [0; 8],
            };
            // SAFETY: the storage has the size and alignment for any address.
            unsafe { place.cast::<sockaddr_in>().write(c) }
        }
        SocketAddr::V6(address) => {
            let c = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: address.flowinfo(),
                sin6_addr: libc::in6_addr {
                    s6_addr: address.ip().octets(),
                },
                sin6_scope_id: address.scope_id(),
            };
            // SAFETY: the storage has the size and alignment for any address.
            unsafe { place.cast::<sockaddr_in6>().write(c) }
        }
    }
}

/// The port, in network byte order. Both families have it in the same place.
pub(super) fn port(address: &sockaddr_storage) -> u16 {
    // SAFETY: the storage is initialised, and large enough.
    unsafe {
        std::ptr::from_ref(address)
            .cast::<sockaddr_in>()
            .read()
            .sin_port
    }
}
