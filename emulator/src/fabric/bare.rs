//! The link of `--interface`: bare RoCEv2 from ordinary UDP sockets.
//!
//! The ICRC covers the IPv4 identification, which a socket neither chooses nor sees. From an
//! unconnected socket that forbids fragmentation, Linux numbers the segments of each call from 0.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;

use socket2::SockRef;
use softverbs_device::GidType;

use super::interface::Adapter;
use super::offload::{self, MOST_BYTES, MOST_SEGMENTS};
use crate::link::{Deliver, Fill, Frame, Hop, Link, Room, Slot};
use crate::time::Time;
use crate::wire::{Network, ROCE_PORT, icrc};
use crate::world::{ANY_PORT, PortId};

const WANTED_BUFFER: usize = 4 << 20;
const PACKETS_PER_ROUND: usize = 32;

pub(super) struct Bare {
    adapter: Adapter,
    sockets: Vec<(IpAddr, Arc<UdpSocket>)>,
    port: PortId,
    slot: Slot,
    has_offload: bool,
    /// Packets of `segment` bytes each, but for the last, along one `route`.
    batch: Vec<u8>,
    segment: usize,
    route: Option<(usize, SocketAddr)>,
    inbox: Box<[u8]>,
}

impl Bare {
    pub(super) fn bind(adapter: &Adapter, port: PortId, slot: Slot) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for (address, socket) in adapter.bind()? {
            socket.set_nonblocking(true)?;
            _ = SockRef::from(&socket).set_recv_buffer_size(WANTED_BUFFER);
            _ = SockRef::from(&socket).set_send_buffer_size(WANTED_BUFFER);
            offload::prepare_for_roce(&socket, address.is_ipv4())?;
            sockets.push((address, Arc::new(socket)));
        }
        let (batch, inbox) = (Vec::with_capacity(MOST_BYTES), vec![0; 1 << 16].into());
        Ok(Self {
            adapter: adapter.clone(),
            sockets,
            port,
            slot,
            has_offload: true,
            batch,
            segment: 0,
            route: None,
            inbox,
        })
    }

    pub(super) fn sockets(&self) -> Vec<Arc<dyn AsFd + Send + Sync>> {
        self.sockets
            .iter()
            .map(|(_, socket)| socket.clone() as _)
            .collect()
    }
}

impl Link for Bare {
    fn room(&mut self, _receiver: Slot, _now: Time) -> Room {
        Room::Free
    }

    fn send(&mut self, frame: &Frame<'_>, _now: Time, fill: Fill<'_>) -> bool {
        let (network, length) = (frame.hop.network, frame.length());
        let socket = self
            .sockets
            .iter()
            .position(|(address, _)| *address == network.source.ip());
        let Some(socket) = socket.filter(|_| frame.lost.is_none()) else {
            return true;
        };
        let route = Some((socket, self.adapter.roce_port_of(network.destination.ip())));
        let joins = self.has_offload
            && route == self.route
            && length <= self.segment
            && self.batch.len().is_multiple_of(self.segment)
            && self.batch.len() < MOST_SEGMENTS * self.segment
            && self.batch.len() + length <= MOST_BYTES;
        if !joins {
            self.flush();
            (self.route, self.segment) = (route, length);
        }
        let start = self.batch.len();
        let network = Network {
            source_port: ROCE_PORT,
            id: (start / self.segment) as u16,
            ..network
        };
        self.batch.resize(start + length, 0);
        let written = Frame {
            hop: Hop {
                network,
                ..frame.hop
            },
            ..*frame
        }
        .write(&mut self.batch[start..], fill);
        if !written {
            self.batch.truncate(start);
        }
        written
    }

    fn flush(&mut self) {
        let Some((socket, to)) = self.route.take() else {
            return;
        };
        let socket = &self.sockets[socket].1;
        if self.batch.len() > self.segment {
            let sent = offload::send_segments(socket, to, &self.batch, self.segment as u16);
            // These are lost, and go again one by one.
            self.has_offload = !sent
                .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)));
        } else if !self.batch.is_empty() {
            _ = socket.send_to(&self.batch, to);
        }
        self.batch.clear();
    }

    fn receive(&mut self, _now: Time, deliver: Deliver<'_>) -> bool {
        let mut has_more = false;
        for (address, socket) in &self.sockets {
            let received = (0..PACKETS_PER_ROUND).map_while(|_| {
                let (length, sender) = socket.recv_from(&mut self.inbox).ok()?;
                let mut network = Network {
                    source: sender.ip().into(),
                    destination: (*address).into(),
                    source_port: sender.port(),
                    hop_limit: 64,
                    ..Network::default()
                };
                let packet = &self.inbox[..length];
                let id = icrc::find_id(&network, packet);
                network.id = id.unwrap_or_default();
                let (kind, to, slot) = (GidType::RoceV2, self.port, self.slot);
                let hop = Hop {
                    network,
                    kind,
                    global: true,
                    sl: 0,
                    from: ANY_PORT,
                    to,
                    sender: slot,
                    receiver: slot,
                };
                deliver(&hop, id.map(|_| packet).ok_or("its ICRC is wrong"));
                Some(())
            });
            has_more |= received.count() == PACKETS_PER_ROUND;
        }
        has_more
    }

    fn nudge(&mut self, _process: Slot) {}
}
