//! UDP segmentation and receive offload, which move up to 64 packets in one system call.
#![allow(unsafe_code, reason = "socket2 has no setter for these options")]

use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};

use socket2::{MsgHdr, SockAddr, SockRef};

pub(super) const MOST_SEGMENTS: usize = 64;

/// The largest UDP payload over IPv4.
pub(super) const MOST_BYTES: usize = 65_507;

/// Asks for segments to be received together. False if the kernel cannot do that.
#[cfg(target_os = "linux")]
pub(super) fn enable(socket: &UdpSocket) -> bool {
    use std::os::fd::AsRawFd;
    let (on, size): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the option's value is an int, and that is what the pointer and the size describe.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_GRO,
            (&raw const on).cast(),
            size,
        ) == 0
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn enable(_socket: &UdpSocket) -> bool {
    false
}

/// Sends `bytes` as datagrams of `segment` bytes each, of which the last may be shorter.
pub(super) fn send_segments(
    socket: &UdpSocket,
    to: SocketAddr,
    bytes: &[u8],
    segment: u16,
) -> io::Result<usize> {
    /// A `cmsghdr` of Linux, with its data.
    #[derive(zerocopy::IntoBytes, zerocopy::Immutable)]
    #[repr(C)]
    struct Control {
        length: usize,
        level: i32,
        kind: i32,
        segment: [u16; 4],
    }
    const UDP_SEGMENT: i32 = 103;
    let length = std::mem::offset_of!(Control, segment) + size_of::<u16>();
    let control = Control {
        length,
        level: libc::IPPROTO_UDP,
        kind: UDP_SEGMENT,
        segment: [segment, 0, 0, 0],
    };
    let (to, buffers) = (SockAddr::from(to), [IoSlice::new(bytes)]);
    let control = zerocopy::IntoBytes::as_bytes(&control);
    SockRef::from(socket).sendmsg(
        &MsgHdr::new()
            .with_addr(&to)
            .with_buffers(&buffers)
            .with_control(control),
        0,
    )
}
