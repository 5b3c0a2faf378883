//! The arguments and results of verbs, as bytes. Both ends are the same program.

use std::io::{Read, Write};

use softverbs_device::*;

pub(super) trait Wire: Sized {
    fn put(&self, to: &mut dyn Write);
    fn get(from: &mut dyn Read) -> Self;
}

const GONE: &str = "the process at the other end has gone";

pub(super) fn get<T: Wire>(from: &mut dyn Read) -> T {
    T::get(from)
}

impl Wire for u64 {
    fn put(&self, to: &mut dyn Write) {
        to.write_all(&self.to_le_bytes()).expect(GONE);
    }

    fn get(from: &mut dyn Read) -> Self {
        let mut bytes = [0; 8];
        from.read_exact(&mut bytes).expect(GONE);
        Self::from_le_bytes(bytes)
    }
}

/// Unlike a `Vec<u8>`, it crosses in one piece.
pub(super) struct Bytes(pub(super) Vec<u8>);

impl Wire for Bytes {
    fn put(&self, to: &mut dyn Write) {
        self.0.len().put(to);
        to.write_all(&self.0).expect(GONE);
    }

    fn get(from: &mut dyn Read) -> Self {
        let mut bytes = vec![0; get(from)];
        from.read_exact(&mut bytes).expect(GONE);
        Self(bytes)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, to: &mut dyn Write) {
        self.len().put(to);
        self.iter().for_each(|item| item.put(to));
    }

    fn get(from: &mut dyn Read) -> Self {
        (0..usize::get(from)).map(|_| get(from)).collect()
    }
}

/// Types that cross as another type.
macro_rules! stand_ins {
    ($($($type:ty),+ as $other:ty: $there:expr, $back:expr;)+) => {$($(
        impl Wire for $type {
            fn put(&self, to: &mut dyn Write) {
                let there: fn(&Self) -> $other = $there;
                there(self).put(to);
            }

            fn get(from: &mut dyn Read) -> Self {
                let back: fn($other) -> Self = $back;
                back(get(from))
            }
        }
    )+)+};
}

stand_ins! {
    u8, u16, u32, usize, i32 as u64: |number| *number as u64, |number| number as Self;
    bool as u64: |flag| (*flag).into(), |number| number != 0;
    () as u64: |()| 0, |_| ();
    String as Bytes: |text| Bytes(text.clone().into()), |bytes| Self::from_utf8(bytes.0).unwrap();
    Gid as Bytes: |gid| Bytes(gid.0.into()), |bytes| Self(bytes.0.try_into().unwrap());
    Pd, Mr, Mw, Dm, Channel, Cq, Qp, Srq, Ah as u64: |handle| handle.0, Self;
    CompletionOpcode, EventKind, GidType, Mtu, QpState, QpType, Status, WindowType as u32:
        |value| value.raw(), |raw| Self::from_raw(raw).unwrap();
    Access, CompletionFlags, DeviceFlags, QpMask, SendFlags as u32:
        |flags| flags.bits(), Self::from_bits_retain;
    LinkLayer, PortState as u32: |value| value.raw(), |raw| Self::from_raw(raw).unwrap();
    Error as (i32, String): |error| (error.errno().0, error.to_string()),
        |(errno, text)| Self::call("the other machine's call", "", Errno(errno), text);
}

/// Types that cross as the number of a variant, and then its fields. A struct has one variant.
macro_rules! variants {
    ($(<$($generic:ident),*> $type:ty { $($tag:literal [$($shape:tt)+] $($field:ident)*;)+ })+) => {$(
        impl<$($generic: Wire),*> Wire for $type {
            fn put(&self, to: &mut dyn Write) {
                $(
                    #[allow(irrefutable_let_patterns, reason = "a struct has one variant")]
                    if let $($shape)+ = self {
                        u64::put(&$tag, to);
                        $($field.put(to);)*
                    }
                )+
            }

            fn get(from: &mut dyn Read) -> Self {
                match u64::get(from) {
                    $($tag => {
                        $(let $field = get(from);)*
                        $($shape)+
                    })+
                    tag => panic!("{} has no variant {tag}", stringify!($type)),
                }
            }
        }
    )+};
}

variants! {
    <T> Option<T> { 0 [None]; 1 [Some(value)] value; }
    <T, E> Result<T, E> { 0 [Ok(value)] value; 1 [Err(error)] error; }
    <A, B> (A, B) { 0 [(a, b)] a b; }
    <> EventSource {
        0 [Self::Device];
        1 [Self::Port(port)] port;
        2 [Self::Cq(cq)] cq;
        3 [Self::Qp(qp)] qp;
        4 [Self::Srq(srq)] srq;
    }
    <> Operation {
        0 [Self::Send { imm }] imm;
        1 [Self::SendInvalidate { rkey }] rkey;
        2 [Self::Write { remote, imm }] remote imm;
        3 [Self::Read { remote }] remote;
        4 [Self::CompareSwap { remote, compare, swap }] remote compare swap;
        5 [Self::FetchAdd { remote, add }] remote add;
        6 [Self::LocalInvalidate { rkey }] rkey;
        7 [Self::BindWindow { mw, rkey, bind }] mw rkey bind;
    }
}

macro_rules! structs {
    ($($type:ident: $($field:ident)+;)+) => {
        variants! { $(<> $type { 0 [Self { $($field),+ }] $($field)+; })+ }
    };
}

/// A send request that owns its list.
pub(super) struct OwnedSend {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) sges: Vec<Sge>,
    pub(super) flags: SendFlags,
    pub(super) destination: Option<UdDestination>,
}

structs! {
    AsyncEvent: kind source;
    OwnedSend: id operation sges flags destination;
    PostError: posted error;
    QpCaps: max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data;
    QueuePair: qp number caps;
    Region: mr lkey rkey;
    Remote: addr rkey;
    Sge: addr length lkey;
    Span: addr length iova;
    SrqAttr: max_wr max_sge srq_limit;
    UdDestination: ah qp_number qkey;
    Window: mw rkey;
    WindowBind: mr addr length access;
}

/// Structs that only their own crate can spell out, and so are filled in from a blank.
macro_rules! filled_in {
    ($($type:ident = $blank:expr, $($field:ident)+;)+) => {$(
        impl Wire for $type {
            fn put(&self, to: &mut dyn Write) {
                $(self.$field.put(to);)+
            }

            fn get(from: &mut dyn Read) -> Self {
                let mut value = $blank;
                $(value.$field = get(from);)+
                value
            }
        }
    )+};
}

filled_in! {
    Address = Self::default(), port dlid sl src_path_bits static_rate global;
    Completion = Self::default(), id status opcode vendor_err byte_len imm qp_number src_qp flags
        pkey_index slid sl timestamp;
    DeviceAttr = Self::default(), fw_ver node_guid vendor_id vendor_part_id flags atomics
        phys_port_cnt max_mr_size max_dm_size max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe
        max_mr max_pd max_qp_rd_atom max_res_rd_atom max_qp_init_rd_atom max_mw max_mcast_grp
        max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_srq max_srq_wr max_srq_sge
        max_pkeys;
    GidEntry = Self::new(0, Gid::default(), GidType::RoceV2), index gid kind interface;
    GlobalRoute = Self::default(), dgid sgid_index hop_limit traffic_class flow_label;
    PortAttr = Self::default(), state link_layer max_mtu active_mtu max_msg_sz gid_tbl_len
        pkey_tbl_len lid sm_lid;
    QpAttr = Self::default(), state cur_state path_mtu qkey rq_psn sq_psn dest_qp_num access caps
        address pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic
        min_rnr_timer port timeout retry_cnt rnr_retry;
    QpInit = Self::new(QpType::Rc, Cq(0), Cq(0), QpCaps::default()), kind send_cq recv_cq srq caps
        signal_all;
    RegionChange = Self::default(), span pd access;
}
