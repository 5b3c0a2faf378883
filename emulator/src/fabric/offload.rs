//! UDP segmentation and receive offload, which move up to 64 packets in one system call.
#![allow(unsafe_code, reason = "socket2 has no setter for these options")]

use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};

use socket2::{MsgHdr, SockAddr, SockRef};

pub(super) const MOST_SEGMENTS: usize = 64;

/// The largest UDP payload over IPv4.
pub(super) const MOST_BYTES: usize = 65_507;

#[cfg(target_os = "linux")]
fn set_option(socket: &UdpSocket, level: i32, name: i32, value: libc::c_int) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer and the size describe an int, which is what these options take.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            size,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Asks for segments to be received together. False if the kernel cannot do that.
#[cfg(target_os = "linux")]
pub(super) fn enable(socket: &UdpSocket) -> bool {
    set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1).is_ok()
}

/// Makes the IPv4 identification predictable, or accepts RoCE's empty UDP checksum over IPv6.
#[cfg(target_os = "linux")]
pub(super) fn prepare_for_roce(socket: &UdpSocket, is_ipv4: bool) -> io::Result<()> {
    match is_ipv4 {
        true => set_option(
            socket,
            libc::IPPROTO_IP,
            libc::IP_MTU_DISCOVER,
            libc::IP_PMTUDISC_DO,
        ),
        false => set_option(socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1),
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn enable(_socket: &UdpSocket) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub(super) fn prepare_for_roce(_socket: &UdpSocket, _is_ipv4: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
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
