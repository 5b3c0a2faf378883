//! The communication manager's datagrams (InfiniBand specification, sections 12.6 and 12.11), and
//! the header that carries IP addresses in them (annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use softverbs_device::Gid;

use super::bits::Cursor;

pub(super) const MAD_BYTES: usize = 256;

/// Base version 1, class 7 (communication management), class version 2, method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];

/// How much private data a program may put in each message.
pub(super) mod room {
    pub(in crate::cm) const REQUEST: usize = 56;
    pub(in crate::cm) const REPLY: usize = 196;
    pub(in crate::cm) const REJECT: usize = 148;
    pub(in crate::cm) const LOOKUP: usize = 180;
    pub(in crate::cm) const ANSWER: usize = 136;
}

/// Why a connection was refused (section 12.6.7.2).
pub(super) mod reason {
    pub(in crate::cm) const TIMEOUT: u16 = 4;
    pub(in crate::cm) const INVALID_SERVICE: u16 = 8;
    pub(in crate::cm) const INVALID_TRANSPORT: u16 = 9;
    pub(in crate::cm) const STALE: u16 = 10;
    pub(in crate::cm) const INVALID_GID: u16 = 12;
    pub(in crate::cm) const INVALID_MTU: u16 = 26;
    pub(in crate::cm) const CONSUMER: u16 = 28;
    pub(in crate::cm) const VENDOR_OPTION: u16 = 35;
}

/// How a lookup ended (section 12.11.2).
pub(super) mod verdict {
    pub(in crate::cm) const FOUND: u8 = 0;
    pub(in crate::cm) const UNSUPPORTED: u8 = 1;
    pub(in crate::cm) const REJECTED: u8 = 2;
}

/// Which message an MRA or a REJ answers.
pub(super) mod subject {
    pub(in crate::cm) const REQUEST: u8 = 0;
    pub(in crate::cm) const REPLY: u8 = 1;
    pub(in crate::cm) const OTHER: u8 = 2;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub transaction: u64,
    /// The sender's number for the exchange; 0 in an answer to a lookup.
    pub sender: u32,
    /// The receiver's number for it; 0 while the sender does not know it.
    pub receiver: u32,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// REQ
    Request(Request),
    /// MRA: the message arrived, and its answer may take as long as `timeout` says.
    Wait { subject: u8, timeout: u8 },
    /// REJ
    Reject(Reject),
    /// REP
    Reply(Offer),
    /// RTU
    Ready,
    /// DREQ, which names the receiver's QP.
    Disconnect { qp: u32 },
    /// DREP
    Disconnected,
    /// SIDR_REQ
    Lookup(Lookup),
    /// SIDR_REP
    Answer(Answer),
}

/// Vendor options that the two ends agree on: enhanced connection establishment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// The vendor's 24-bit number.
    pub vendor: u32,
    /// The vendor's own bits.
    pub options: u32,
}

/// What one end says of itself, in a REQ or a REP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Offer {
    pub guid: u64,
    pub qp: u32,
    /// The first PSN that this end expects to receive.
    pub psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    /// How often the other end is to retry after an RNR NAK.
    pub rnr_retry: u8,
    pub srq: bool,
    pub ece: Ece,
    pub private: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Request {
    pub offer: Offer,
    pub service: u64,
    pub ip: IpHeader,
    /// 0 for RC, 1 for UC.
    pub transport: u8,
    /// How long the receiver may take to answer, and how long the sender may.
    pub receiver_timeout: u8,
    pub sender_timeout: u8,
    pub cm_retries: u8,
    pub retry: u8,
    pub pkey: u16,
    pub mtu: u8,
    pub slid: u16,
    pub dlid: u16,
    pub sgid: Gid,
    pub dgid: Gid,
    pub flow_label: u32,
    pub rate: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub sl: u8,
    pub subnet_local: bool,
    pub ack_timeout: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Reject {
    pub subject: u8,
    pub reason: u16,
    /// With [`reason::TIMEOUT`], the sender's: it may not know the receiver's number.
    pub guid: u64,
    pub private: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lookup {
    pub pkey: u16,
    pub service: u64,
    pub ip: IpHeader,
    pub private: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Answer {
    pub verdict: u8,
    pub qp: u32,
    pub service: u64,
    pub qkey: u32,
    pub private: Vec<u8>,
}

/// The start of a request's private data. The destination port is in the service ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct IpHeader {
    version: u8,
    family: u8,
    port: u16,
    source: [u8; 16],
    destination: [u8; 16],
}

impl IpHeader {
    pub(super) fn new(source: SocketAddr, destination: IpAddr) -> Self {
        let octets = |ip: IpAddr| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self {
            version: 0,
            family: if destination.is_ipv4() { 4 } else { 6 },
            port: source.port(),
            source: octets(source.ip()),
            destination: octets(destination),
        }
    }

    /// The source and the destination, unless the private data is some other protocol's.
    pub(super) fn addresses(&self) -> Option<(SocketAddr, IpAddr)> {
        let ip = |octets: [u8; 16]| match (self.version, self.family) {
            (0, 4) => Some(Ipv4Addr::from_bits(u128::from_be_bytes(octets) as u32).into()),
            (0, 6) => Some(IpAddr::from(Ipv6Addr::from(octets))),
            _ => None,
        };
        Some(((ip(self.source)?, self.port).into(), ip(self.destination)?))
    }

    fn walk(&mut self, at: &mut Cursor<'_>) {
        at.field(8, &mut self.version).field(4, &mut self.family);
        at.skip(4).field(16, &mut self.port);
        at.octets(&mut self.source).octets(&mut self.destination);
    }
}

impl Message {
    pub(super) fn encode(&self) -> [u8; MAD_BYTES] {
        let mut bytes = [0; MAD_BYTES];
        bytes[..4].copy_from_slice(&PREAMBLE);
        self.clone().walk(&mut Cursor::writing(&mut bytes));
        bytes
    }

    /// The message, or why it is none of ours.
    pub(super) fn decode(mut bytes: [u8; MAD_BYTES]) -> Result<Self, String> {
        if bytes[..4] != PREAMBLE {
            let [base, class, version, method, ..] = bytes;
            return Err(format!(
                "it has base version {base}, class {class:#x}, class version {version} and \
                 method {method:#x}, so it is not for the connection manager"
            ));
        }
        let body = match u16::from_be_bytes([bytes[16], bytes[17]]) {
            0x10 => Body::Request(Request::default()),
            0x11 => Body::Wait {
                subject: 0,
                timeout: 0,
            },
            0x12 => Body::Reject(Reject::default()),
            0x13 => Body::Reply(Offer::default()),
            0x14 => Body::Ready,
            0x15 => Body::Disconnect { qp: 0 },
            0x16 => Body::Disconnected,
            0x17 => Body::Lookup(Lookup::default()),
            0x18 => Body::Answer(Answer::default()),
            other => return Err(format!("its attribute {other:#x} is not supported")),
        };
        let mut message = Self {
            transaction: 0,
            sender: 0,
            receiver: 0,
            body,
        };
        message.walk(&mut Cursor::reading(&mut bytes));
        Ok(message)
    }

    fn walk(&mut self, at: &mut Cursor<'_>) {
        at.skip(64).field(64, &mut self.transaction);
        at.field(16, &mut self.body.attribute()).skip(16);
        match &mut self.body {
            Body::Request(Request { offer, .. }) | Body::Reply(offer) => {
                at.field(32, &mut offer.ece.options)
            }
            _ => at.skip(32),
        };
        match self.body {
            Body::Request(_) | Body::Lookup(_) => at.field(32, &mut self.sender),
            Body::Answer(_) => at.field(32, &mut self.receiver),
            _ => at.field(32, &mut self.sender).field(32, &mut self.receiver),
        };
        self.body.walk(at);
    }
}

impl Body {
    fn attribute(&self) -> u16 {
        match self {
            Self::Request(_) => 0x10,
            Self::Wait { .. } => 0x11,
            Self::Reject(_) => 0x12,
            Self::Reply(_) => 0x13,
            Self::Ready => 0x14,
            Self::Disconnect { .. } => 0x15,
            Self::Disconnected => 0x16,
            Self::Lookup(_) => 0x17,
            Self::Answer(_) => 0x18,
        }
    }

    fn walk(&mut self, at: &mut Cursor<'_>) {
        match self {
            Self::Request(request) => request.walk(at),
            Self::Wait { subject, timeout } => {
                at.field(2, subject).skip(6).field(5, timeout);
            }
            Self::Reject(reject) => {
                let mut extra: u8 = if reject.reason == reason::TIMEOUT {
                    8
                } else {
                    0
                };
                at.field(2, &mut reject.subject).skip(6);
                at.field(7, &mut extra).skip(1);
                at.field(16, &mut reject.reason).field(64, &mut reject.guid);
                at.skip(64 * 8).rest(&mut reject.private);
            }
            Self::Reply(offer) => offer.walk_reply(at),
            Self::Ready | Self::Disconnected => {}
            Self::Disconnect { qp } => {
                at.field(24, qp);
            }
            Self::Lookup(lookup) => {
                at.field(16, &mut lookup.pkey).skip(16);
                at.field(64, &mut lookup.service);
                lookup.ip.walk(at);
                at.rest(&mut lookup.private);
            }
            Self::Answer(answer) => {
                at.field(8, &mut answer.verdict).skip(24);
                at.field(24, &mut answer.qp).skip(8);
                at.field(64, &mut answer.service)
                    .field(32, &mut answer.qkey);
                at.skip(72 * 8).rest(&mut answer.private);
            }
        }
    }
}

impl Request {
    fn walk(&mut self, at: &mut Cursor<'_>) {
        let offer = &mut self.offer;
        at.skip(8).field(24, &mut offer.ece.vendor);
        at.field(64, &mut self.service).field(64, &mut offer.guid);
        at.skip(64).field(24, &mut offer.qp);
        at.field(8, &mut offer.responder_resources).skip(24);
        at.field(8, &mut offer.initiator_depth).skip(24);
        at.field(5, &mut self.receiver_timeout);
        at.field(2, &mut self.transport)
            .flag(&mut offer.flow_control);
        at.field(24, &mut offer.psn)
            .field(5, &mut self.sender_timeout);
        at.field(3, &mut self.retry).field(16, &mut self.pkey);
        at.field(4, &mut self.mtu)
            .skip(1)
            .field(3, &mut offer.rnr_retry);
        at.field(4, &mut self.cm_retries)
            .flag(&mut offer.srq)
            .skip(3);
        at.field(16, &mut self.slid).field(16, &mut self.dlid);
        at.octets(&mut self.sgid.0).octets(&mut self.dgid.0);
        at.field(20, &mut self.flow_label)
            .skip(6)
            .field(6, &mut self.rate);
        at.field(8, &mut self.traffic_class)
            .field(8, &mut self.hop_limit);
        at.field(4, &mut self.sl)
            .flag(&mut self.subnet_local)
            .skip(3);
        at.field(5, &mut self.ack_timeout).skip(3);
        // The alternate path.
        at.skip(44 * 8);
        self.ip.walk(at);
        at.rest(&mut offer.private);
    }
}

impl Offer {
    fn walk_reply(&mut self, at: &mut Cursor<'_>) {
        // The vendor's number is spread over three bytes that were once reserved.
        let [_, mut high, mut middle, mut low] = self.ece.vendor.to_be_bytes();
        let mut ack_delay = 15u8;
        at.skip(32).field(24, &mut self.qp).field(8, &mut high);
        at.skip(24).field(8, &mut middle);
        at.field(24, &mut self.psn).field(8, &mut low);
        at.field(8, &mut self.responder_resources);
        at.field(8, &mut self.initiator_depth);
        at.field(5, &mut ack_delay)
            .skip(2)
            .flag(&mut self.flow_control);
        at.field(3, &mut self.rnr_retry).flag(&mut self.srq).skip(4);
        at.field(64, &mut self.guid).rest(&mut self.private);
        self.ece.vendor = u32::from_be_bytes([0, high, middle, low]);
    }
}
